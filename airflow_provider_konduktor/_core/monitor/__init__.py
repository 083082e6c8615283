"""The loop that follows a job or a rollout, with its watches, log streams and messages."""
