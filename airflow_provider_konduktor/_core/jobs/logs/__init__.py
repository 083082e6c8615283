"""Find a job by its name and download its logs, even after its JobSet has been deleted."""
