"""Runs two clusters whose pods reach the same bucket."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from sandbox import lifecycle, relay
from sandbox.buckets import S3_PORT
from sandbox.isolation import NODE_ADDRESS
from sandbox.layout import Layout
from sandbox.waiting import wait_until
from sandbox.workers import first_node_pid
from tests.support.airflow_server import running_airflow
from tests.support.buckets import S3Prefix
from tests.support.kube import Kube
from tests.support.proxy import running_proxy
from tests.support.several_nodes import IMAGES, several_nodes

GPU_LABEL = "nvidia.com/gpu.product"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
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


@contextmanager
def running_two_clusters(folder):
    """Run two clusters, each behind a proxy, and an Airflow that has a connection to each.

    The cluster of `proxied` has Kueue, the bucket, a spot node of H100s named node-1, and an on-demand node
    of A100s named node-2. The cluster of `west` has one node of H100s.
    """
    for name in ("home", "west", "airflow"):
        (folder / name).mkdir()
    with ExitStack() as stack:
        home = stack.enter_context(several_nodes(folder / "home", count=2))
        lifecycle.add(home.layout, "kueue")
        home.kube("label", "node", "node-1", f"{GPU_LABEL}={H100}", f"{CAPACITY_TYPE}=spot")
        home.kube("label", "node", "node-2", f"{GPU_LABEL}={A100}", f"{CAPACITY_TYPE}=on-demand")
        west = stack.enter_context(west_of(home, folder / "west"))
        for kube in (home.kube, west):
            kube.account.grant("default", "cluster-usage")
        west_proxy = stack.enter_context(running_proxy(west.account.kubeconfig))
        s3 = S3Prefix(home.buckets)
        variables = {
            "AIRFLOW_CONN_WEST": json.dumps(
                {"conn_type": "konduktor", "extra": {"kube_config_secret": west_proxy.config}}
            ),
            "AIRFLOW_CONN_SHARED_S3": json.dumps(s3.connection),
        }
        fields = {"bucket": s3.url, "storage_conn_id": "shared_s3"}
        kubeconfig = home.kube.account.kubeconfig
        airflow = stack.enter_context(
            running_airflow(folder / "airflow", kubeconfig, settings=variables, fields=fields)
        )
        variables["AIRFLOW_CONN_PROXIED"] = airflow.scheduler.variables["AIRFLOW_CONN_PROXIED"]
        yield SimpleNamespace(
            home=home,
            west=west,
            west_proxy=west_proxy,
            s3=s3,
            airflow=airflow,
            variables=variables,
            shut_down=stack.close,
        )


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
