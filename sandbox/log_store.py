"""Run VictoriaLogs as the sandbox's log store, with vlagent collecting every pod's log."""

import socket

import yaml

from sandbox import controllers, images, relay
from sandbox.layout import Layout

PORT = 9428
# A connection looks for the log store at this Service by default.
NAMESPACE, SERVICE = "victoria-logs", "vls-victoria-logs-single-server"
PROXY_PATH = f"/api/v1/namespaces/{NAMESPACE}/services/{SERVICE}:{PORT}/proxy"


def open_port(layout: Layout, listener: socket.socket) -> None:
    """Relay `listener`, which is on the host's loopback, to the store, and record its URL.

    This runs inside the node.
    """
    relay.start(listener, PORT)
    (layout.run / "log-store-url").write_text(f"http://127.0.0.1:{listener.getsockname()[1]}")


def url(layout: Layout) -> str:
    """Return the store's URL on the host."""
    return (layout.run / "log-store-url").read_text()


def store_command(layout: Layout) -> list[str]:
    return [
        str(controllers.victoria_logs() / "victoria-logs"),
        f"-storageDataPath={layout.run}/victoria-logs",
        f"-httpListenAddr=:{PORT}",
        "-retentionPeriod=90d",
        "-memory.allowedBytes=512MiB",
    ]


def collector_command(layout: Layout) -> list[str]:
    return [
        # vlagent exits on some races, such as a namespace that is deleted before its pods. The loop restarts
        # it, as its DaemonSet would.
        *("sh", "-c", 'while :; do "$@"; sleep 1; done', "vlagent"),
        str(controllers.victoria_logs() / "vlagent"),
        "-kubernetesCollector",
        # Tests that print millions of lines opt out by labelling their namespace logs=none.
        "-kubernetesCollector.excludeFilter=kubernetes.namespace_labels.logs:=none",
        f"-tmpDataPath={layout.run}/vlagent",
        f"-remoteWrite.url=http://127.0.0.1:{PORT}/insert/native",
        "-httpListenAddr=127.0.0.1:9429",
    ]


def manifests() -> str:
    """Return the YAML of the store's namespace, its Service and a placeholder pod.

    The API server proxies only to pods, and the store is a plain process on the node. A pod with
    `hostNetwork` has the node's address, so requests for that pod reach the store.
    """
    labels = {"app": "victoria-logs"}
    metadata = {"name": SERVICE, "namespace": NAMESPACE, "labels": labels}
    specs = {
        "Service": {"selector": labels, "ports": [{"port": PORT}]},
        "Pod": {"hostNetwork": True, "containers": [{"name": "pause", "image": images.PAUSE}]},
    }
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
    objects = (
        {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec} for kind, spec in specs.items()
    )
    return yaml.safe_dump_all([namespace, *objects])
