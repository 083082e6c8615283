"""A real one-node Kubernetes for the demo and the tests. See docs/sandbox.md."""


class SandboxError(Exception):
    """A failure whose message is all that the user needs."""
