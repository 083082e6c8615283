"""A server's objects: its Deployment, Service and autoscaler."""
