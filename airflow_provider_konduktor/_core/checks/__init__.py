"""Check whether a cluster is ready to run jobs, and say how to fix what is not."""
