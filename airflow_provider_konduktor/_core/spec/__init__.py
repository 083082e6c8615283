"""What the user wrote: task files, read and checked. Nothing here needs a cluster or Airflow."""
