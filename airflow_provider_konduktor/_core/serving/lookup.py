"""Ask the server about a Deployment, and about the address of its Service."""

from dataclasses import dataclass

from airflow_provider_konduktor._core.kube.client import ROOTS, Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import SERVER_LABEL
from airflow_provider_konduktor._core.manifests.servers.autoscalers import POD_AUTOSCALER
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutRef
from airflow_provider_konduktor._core.serving.service_check import selects
from airflow_provider_konduktor._core.serving.state import DeploymentState, Replica, is_owned
from airflow_provider_konduktor._core.spec.tree import dig

EXPRESSIONS = {"In": "{key} in ({values})", "NotIn": "{key} notin ({values})", "Exists": "{key}"}
Described = tuple[DeploymentState, DeploymentSummary]


async def read_state(
    client: Client, ref: RolloutRef, retry_timeout: float | None = None
) -> DeploymentState | None:
    if (deployment := await client.find("Deployment", ref.namespace, ref.name, retry_timeout)) is None:
        return None
    selector = _selector_text(deployment["spec"]["selector"])
    sets, _ = await client.list("ReplicaSet", ref.namespace, selector, retry_timeout)
    pods, _ = await client.list("Pod", ref.namespace, selector, retry_timeout)
    return DeploymentState(deployment, [each for each in sets if is_owned(each, deployment)], pods)


async def terminating_objects(
    client: Client, ref: RolloutRef, state: DeploymentState | None, retry_timeout: float | None = None
) -> list[Object]:
    """What is being deleted of a server. A cloud takes minutes to let a load balancer's Service go."""
    services, _ = await client.list("Service", ref.namespace, f"{SERVER_LABEL}={ref.name}", retry_timeout)
    found = [*([state.deployment] if state else ()), *(each | {"kind": "Service"} for each in services)]
    return [each for each in found if "deletionTimestamp" in each["metadata"]]


def _selector_text(selector: Object) -> str:
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for each in selector.get("matchExpressions", ()):
        form = EXPRESSIONS.get(each["operator"], "!{key}")
        terms.append(form.format(key=each["key"], values=",".join(each.get("values", ()))))
    return ",".join(terms)


@dataclass(frozen=True)
class Endpoint:
    """`awaited` is the name of a Service whose load balancer has no address yet."""

    url: str | None = None
    awaited: str | None = None


async def endpoint_of(client: Client, state: DeploymentState, retry_timeout: float | None = None) -> Endpoint:
    """That of the Service with the Deployment's name, or else of another that selects its pods."""

    def suits(service: Object | None) -> bool:
        return bool(selects(service, state.deployment["spec"]["template"]) and dig(service, "spec", "ports"))

    service = await client.find("Service", state.namespace, state.name, retry_timeout)
    if not suits(service) or dig(service, "spec", "clusterIP") == "None":
        others = filter(
            suits, (await client.list("Service", state.namespace, retry_timeout=retry_timeout))[0]
        )
        service = min(others, key=lambda each: each["spec"].get("clusterIP") == "None", default=None)
    return _endpoint(service, state) if service else Endpoint()


def _endpoint(service: Object, state: DeploymentState) -> Endpoint:
    name, kind, ports = service["metadata"]["name"], service["spec"]["type"], service["spec"]["ports"]
    port = next((each for each in ports if each.get("name") in ("serve", "http", "https")), ports[0])
    host, number = f"{name}.{state.namespace}.svc", port["port"]
    if kind == "LoadBalancer":
        ingress = dig(service, "status", "loadBalancer", "ingress", 0) or {}
        if not (host := ingress.get("hostname") or ingress.get("ip") or ""):
            return Endpoint(awaited=name)
    elif kind == "NodePort":
        nodes = (each["status"]["hostIP"] for each in state.pods if Replica(each).ready_at)
        if not (host := next(nodes, "")):
            return Endpoint()
        number = port["nodePort"]
    scheme = "https" if "https" in (port.get("name"), port.get("appProtocol")) else "http"
    return Endpoint(f"{scheme}://{f'[{host}]' if ':' in host else host}:{number}")


async def describe(client: Client, ref: RolloutRef) -> Described | None:
    state = await read_state(client, ref)
    return (state, state.summary((await endpoint_of(client, state)).url)) if state else None


async def summary_of(client: Client, ref: RolloutRef) -> DeploymentSummary | None:
    return found[1] if (found := await describe(client, ref)) else None


async def list_servers(client: Client, namespace: str) -> list[DeploymentSummary]:
    return [summary for _, summary in await describe_ours(client, namespace)]


async def describe_ours(client: Client, namespace: str) -> list[Described]:
    """Those that this provider made."""
    deployments, _ = await client.list("Deployment", namespace, SERVER_LABEL, metadata_only=True)
    refs = (RolloutRef(each["metadata"]["name"], namespace) for each in deployments)
    return [found for ref in refs if (found := await describe(client, ref))]


async def has_aibrix(client: Client) -> bool:
    """Anyone may ask which kinds an API has."""
    try:
        api = await client.request("GET", ROOTS[POD_AUTOSCALER])
    except ApiError as error:
        if error.status != 404:
            raise
        return False
    return any(each["kind"] == POD_AUTOSCALER for each in api["resources"])
