"""This package renders a task as Kubernetes objects, in dicts, and holds the scripts that run in pods."""
