"""This package renders a server's objects: its Deployment, and all that the Deployment owns."""
