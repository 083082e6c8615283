"""Run metrics-server, and register it and KEDA's adapter as extensions of the API server."""

from pathlib import Path

from sandbox import certificates, controllers
from sandbox.layout import Layout
from sandbox.machine import Machine

METRICS_SERVER = "sigs.k8s.io/metrics-server@v0.8.1"
PORT = 4443


def metrics_server() -> Path:
    return controllers.from_module("metrics-server", METRICS_SERVER, "cmd/metrics-server") / "metrics-server"


def start_metrics_server(node: Machine) -> None:
    command = [
        str(metrics_server()),
        *serving_flags(node.layout, PORT),
        f"--kubeconfig={node.layout.run}/kubeconfig",
        # It refuses a shorter resolution, and a timeout that is not shorter still.
        "--metric-resolution=10s",
        "--kubelet-request-timeout=8s",
        "--kubelet-preferred-address-types=InternalIP",
        # Every kubelet has the same certificate, which names only the first node's address.
        "--kubelet-insecure-tls",
    ]
    node.start(command, name="metrics-server")
    register(node, "metrics.k8s.io", PORT)


def serving_flags(layout: Layout, port: int) -> list[str]:
    """Return the flags that every extension API server takes."""
    return [
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        f"--tls-cert-file={layout.run}/tls.crt",
        f"--tls-private-key-file={layout.run}/tls.key",
        f"--authentication-kubeconfig={layout.run}/kubeconfig",
        f"--authorization-kubeconfig={layout.run}/kubeconfig",
    ]


def register(node: Machine, group: str, port: int) -> None:
    """Have the API server pass requests for `group` to `port` on its loopback, and wait until that works."""
    metadata = {"name": group.replace(".", "-"), "namespace": "kube-system"}
    # An APIService must name a Service, and only this type of Service can lead to loopback.
    loopback = {"type": "ExternalName", "externalName": "127.0.0.1"}
    spec = {
        "group": group,
        "version": "v1beta1",
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "service": {**metadata, "port": port},
        "caBundle": certificates.encoded(node.layout.run / "ca.crt"),
    }
    # While a registered API does not answer, every client's discovery fails in part.
    server = (f"--server=https://127.0.0.1:{port}", "--request-timeout=5s")
    node.wait_for(f"the server of {group}", "kubectl", *server, "get", "--raw=/livez/ping")
    node.create(
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": loopback},
        {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": f"v1beta1.{group}"},
            "spec": spec,
        },
    )
    node.wait_for(group, "kubectl", "get", f"--raw=/apis/{group}/v1beta1")
