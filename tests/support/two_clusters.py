"""Runs a second cluster whose pods reach the bucket of the first."""

import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

from sandbox import lifecycle, relay
from sandbox.buckets import S3_PORT
from sandbox.isolation import NODE_ADDRESS
from sandbox.layout import Layout
from sandbox.waiting import wait_until
from sandbox.workers import first_node_pid
from tests.support.kube import Kube
from tests.support.several_nodes import IMAGES

GPU_LABEL = "nvidia.com/gpu.product"
H100, A100 = "NVIDIA-H100-80GB-HBM3", "NVIDIA-A100-SXM4-40GB"
# A socket stays in the network namespace that created it, whichever process it is sent to.
SEND_LISTENER = f"""
import socket, sys
listener = socket.create_server(("{NODE_ADDRESS}", {S3_PORT}))
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [listener.fileno()])
"""


@contextmanager
def west_of(home, folder):
    """Yield the `Kube` of a cluster with one node of H100s. `home` is a `SeveralNodes`."""
    layout = Layout(folder)
    with lifecycle.running(layout, IMAGES):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            enter = ["nsenter", f"--target={first_node_pid(layout)}", "--net"]
            command = [*enter, sys.executable, "-c", SEND_LISTENER, str(theirs.fileno())]
            subprocess.run(command, pass_fds=[theirs.fileno()], check=True)
            _, [listener], *_ = socket.recv_fds(ours, 1, 1)
        relay.start(socket.socket(fileno=listener), home.buckets.s3_port)
        kube = Kube(layout.kubeconfig)
        kube("label", "node", "sandbox", f"{GPU_LABEL}={H100}")
        yield kube
    shutil.rmtree(layout.node)


def hold_gpus(kube, node):
    """Take all the GPUs of a node, and return a function that gives them back."""
    container = {"name": "main", "image": "busybox:1.37", "command": ["sleep", "9999"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": "8"}}
    spec = {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 0}
    name = f"holder-{node}"
    kube.request("POST", "pods", body={"metadata": {"name": name}, "spec": spec})
    running = f"--field-selector=metadata.name={name},status.phase=Running"
    wait_until(lambda: kube.get("pods", running), f"{name} to run")
    return lambda: kube.request("DELETE", "pods", name, gracePeriodSeconds=0)
