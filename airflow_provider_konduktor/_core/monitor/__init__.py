"""Monitor a job or a rollout: the reconcile loop, its watches, its log streams and its messages."""
