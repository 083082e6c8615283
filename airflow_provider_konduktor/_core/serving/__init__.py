"""A Deployment's life: begin a rollout, follow it, keep it or roll it back, and remove it all."""
