"""Run Traefik on the first node as the controller and the proxy of the Gateway `gateway/public`."""

import socket
from pathlib import Path

from sandbox import certificates, conda, controllers, relay
from sandbox.isolation import DOMAIN, NODE_ADDRESS
from sandbox.layout import Layout
from sandbox.machine import Machine

GATEWAY_API = "sigs.k8s.io/gateway-api@v1.6.3"
NAMESPACE, NAME = "gateway", "public"
# The Gateway has one listener of each of these names.
PORTS = {"https": 443, "http": 80}
METRICS_ADDRESS = "127.0.0.1:9100"


def traefik() -> Path:
    return conda.programs("traefik", "traefik==3.7.1") / "bin" / "traefik"


def crds() -> Path:
    return controllers.from_module("gateway-api", GATEWAY_API, crds="config/crd/standard") / "crds"


def install() -> None:
    traefik()
    crds()


def open_ports(layout: Layout, listeners: list[socket.socket]) -> None:
    """Relay `listeners`, which are on the host's loopback, to the Gateway. This runs inside the node."""
    for (name, port), listener in zip(PORTS.items(), listeners, strict=True):
        relay.start(listener, port)
        (layout.run / f"gateway-{name}-port").write_text(str(listener.getsockname()[1]))


def host_port(layout: Layout, listener: str) -> int:
    """Return the port on the host's loopback that leads to the listener "https" or "http"."""
    return int((layout.run / f"gateway-{listener}-port").read_text())


def start(node: Machine) -> None:
    node.create_crds(crds())
    node.create(*_objects(node.layout))
    node.start(_command(), name="traefik")
    wait = ("kubectl", "wait", f"--namespace={NAMESPACE}", f"gateway/{NAME}", "--timeout=2s")
    node.wait_for("the Gateway", *wait, "--for=condition=Programmed")
    node.wait_for_url("Traefik", f"http://{METRICS_ADDRESS}/ping")


def _command() -> list[str]:
    return [
        str(traefik()),
        "--global.checkNewVersion=false",
        "--global.sendAnonymousUsage=false",
        "--log.level=INFO",
        "--log.noColor",
        "--accessLog",
        *(f"--entryPoints.{name}.address=:{port}" for name, port in PORTS.items()),
        f"--entryPoints.traefik.address={METRICS_ADDRESS}",
        "--ping",
        "--providers.kubernetesGateway",
        f"--providers.kubernetesGateway.statusAddress.ip={NODE_ADDRESS}",
        "--metrics.prometheus.addRoutersLabels",
    ]


def _objects(layout: Layout) -> list[dict[str, object]]:
    api = "gateway.networking.k8s.io/v1"
    metadata = {"name": NAME, "namespace": NAMESPACE}
    files = {f"tls.{part}": certificates.encoded(layout.run / f"gateway.{part}") for part in ("crt", "key")}
    everyone = {"namespaces": {"from": "All"}}
    https, http = (
        {"name": name, "protocol": name.upper(), "port": port, "allowedRoutes": everyone}
        for name, port in PORTS.items()
    )
    https |= {"hostname": f"*.{DOMAIN}", "tls": {"mode": "Terminate", "certificateRefs": [{"name": NAME}]}}
    controller = {"controllerName": "traefik.io/gateway-controller"}
    spec = {"gatewayClassName": "traefik", "listeners": [https, http]}
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "type": "kubernetes.io/tls",
            "data": files,
        },
        {"apiVersion": api, "kind": "GatewayClass", "metadata": {"name": "traefik"}, "spec": controller},
        {"apiVersion": api, "kind": "Gateway", "metadata": metadata, "spec": spec},
    ]
