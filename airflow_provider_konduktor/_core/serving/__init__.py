"""Start a Deployment's rollout, follow it, promote it or roll it back, and delete the server."""
