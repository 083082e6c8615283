"""Pure functions from a JobSet, its pods, its Workload and its Events to the job's state."""
