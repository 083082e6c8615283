"""A task as Kubernetes objects, built as dicts, and the scripts that run in its pods."""
