"""Compute a job's state from its JobSet, pods, Workload and Events, without making any request."""
