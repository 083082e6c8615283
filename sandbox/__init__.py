"""A real one-node Kubernetes for the demo and the tests. See docs/development/contributing.md."""


class SandboxError(Exception):
    """A failure whose message is all that the user needs."""
