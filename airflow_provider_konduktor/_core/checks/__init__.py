"""Whether a cluster is fit to run jobs, and what to do where it is not."""
