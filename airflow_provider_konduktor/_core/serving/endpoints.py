"""Find the URL at which a server is reached."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ignore_status
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.serving.acceptance import route_problem
from airflow_provider_konduktor._core.serving.replica import Replica
from airflow_provider_konduktor._core.serving.service_check import selects
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.spec.deployment import ROUTE
from airflow_provider_konduktor._core.spec.tree import dig

DEFAULT_PORTS = {"https": 443, "http": 80}


@dataclass(frozen=True)
class Endpoint:
    """A server's URL, if it has one.

    Attributes:
        pending_service: The name of a Service whose load balancer has no address yet.
        pending_route: Why the server's route does not work yet.
    """

    url: str | None = None
    pending_service: str | None = None
    pending_route: str | None = None


async def find_endpoint(
    client: Client, state: DeploymentState, retry_timeout: float | None = None
) -> Endpoint:
    """Return the endpoint of the server's route, or else that of its Service."""
    for name in sorted(name for kind, name in state.history.objects if kind == ROUTE):
        route = None
        with ignore_status(403):  # A reader, such as the page, may have an older Role than the deployer.
            route = await client.find(ROUTE, state.namespace, name, retry_timeout)
        if route:
            if problem := route_problem(route):
                return Endpoint(pending_route=str(problem))
            if url := await _route_url(client, route, retry_timeout):
                return Endpoint(url)
    service = await find_service(client, state, retry_timeout)
    return _endpoint_of(service, state) if service else Endpoint()


async def find_cluster_url(client: Client, state: DeploymentState) -> str | None:
    """Return the URL of the server's Service inside the cluster, whatever other address it has."""
    service = await find_service(client, state)
    return _endpoint_of(merged(service, {"spec": {"type": "ClusterIP"}}), state).url if service else None


async def _route_url(client: Client, route: Object, retry_timeout: float | None) -> str | None:
    host = next((name for name in route["spec"].get("hostnames", ()) if "*" not in name), None)
    if not (host and (parent := dig(route, "spec", "parentRefs", 0))):
        return None
    gateway = None
    with ignore_status(403):  # A Role does not reach a Gateway in another namespace.
        namespace = parent.get("namespace", route["metadata"]["namespace"])
        gateway = await client.find("Gateway", namespace, parent["name"], retry_timeout)
    addresses = [
        (listener["protocol"].lower(), listener["port"])
        for listener in dig(gateway, "spec", "listeners") or ()
        if listener["protocol"].lower() in DEFAULT_PORTS
        and parent.get("sectionName") in (None, listener["name"])
        and parent.get("port") in (None, listener["port"])
        and fnmatchcase(host, listener.get("hostname", "*"))
    ]
    scheme, port = max(addresses, key=lambda address: address[0] == "https", default=("https", 443))
    match = dig(route, "spec", "rules", 0, "matches", 0, "path") or {}
    path = match.get("value", "").rstrip("/") if match.get("type") == "PathPrefix" else ""
    return f"{scheme}://{host}{'' if port == DEFAULT_PORTS[scheme] else f':{port}'}{path}"


async def find_service(
    client: Client, state: DeploymentState, retry_timeout: float | None = None
) -> Object | None:
    """Return the Service with the Deployment's name, or another that selects its pods.

    A headless Service is used only if there is no other.
    """

    def reaches_pods(service: Object | None) -> bool:
        return bool(selects(service, state.deployment["spec"]["template"]) and dig(service, "spec", "ports"))

    def is_headless(service: Object | None) -> bool:
        return bool(dig(service, "spec", "clusterIP") == "None")

    service = await client.find("Service", state.namespace, state.name, retry_timeout)
    if not reaches_pods(service) or is_headless(service):
        services, _ = await client.list("Service", state.namespace, retry_timeout=retry_timeout)
        service = min(filter(reaches_pods, services), key=is_headless, default=None)
    return service


def _endpoint_of(service: Object, state: DeploymentState) -> Endpoint:
    name, spec = service["metadata"]["name"], service["spec"]
    named = (port for port in spec["ports"] if port.get("name") in ("serve", "http", "https"))
    port = next(named, spec["ports"][0])
    host, number = f"{name}.{state.namespace}.svc", port["port"]
    if spec["type"] == "LoadBalancer":
        ingress = dig(service, "status", "loadBalancer", "ingress", 0) or {}
        if not (host := ingress.get("hostname") or ingress.get("ip") or ""):
            return Endpoint(pending_service=name)
    elif spec["type"] == "NodePort":
        node_addresses = (pod["status"]["hostIP"] for pod in state.pods if Replica(pod).ready_at)
        if not (host := next(node_addresses, "")):
            return Endpoint()
        number = port["nodePort"]
    scheme = "https" if "https" in (port.get("name"), port.get("appProtocol")) else "http"
    host = f"[{host}]" if ":" in host else host
    return Endpoint(f"{scheme}://{host}:{number}")
