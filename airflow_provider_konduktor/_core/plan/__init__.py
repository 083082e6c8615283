"""Hold a validated spec, and build the Kubernetes objects of a job or a server from it."""
