"""This package renders a server's objects: its Deployment, Service and autoscaler."""
