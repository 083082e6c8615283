"""The sandbox is a real Kubernetes cluster for the demo and the tests.

`lifecycle` installs the programs and starts `keeper`, which supervises the cluster from the host. `keeper`
runs `node` in new Linux namespaces, and `node` starts the control plane and the first node. `workers` adds
more nodes, each of which runs `worker_node` in namespaces of its own. See docs/development/contributing.md.
"""


class SandboxError(Exception):
    """An expected failure, which is shown as a message with no traceback."""
