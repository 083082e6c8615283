"""Turn an operator's arguments into the Kubernetes objects that it will create."""
