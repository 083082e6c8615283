"""The cluster's GPUs by type: how many there are, and how many a job could have now."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import Format
from airflow_provider_konduktor._core.manifests.placement.inventory import DEVICES, NodeInfo, gpu_name_of
from airflow_provider_konduktor._core.nodes.taints import faulty_taint

UNLABELLED = "unlabelled"
LIVE = "status.phase!=Succeeded,status.phase!=Failed"


@dataclass(frozen=True)
class GpuCount:
    """The accelerators of one type.

    Attributes:
        type: As the nodes' label has it, in capitals, or "unlabelled".
        resource: Such as nvidia.com/gpu.
        unavailable: Those on nodes that are not ready, are cordoned or are marked as faulty.
        free: The rest, less those that pods hold. None without the right to list every namespace's pods.
        most_free_on_a_node: The most that one pod could get.
    """

    type: str
    resource: str
    nodes: int
    total: int
    unavailable: int
    free: int | None
    most_free_on_a_node: int | None

    def __str__(self) -> str:
        name = f"{UNLABELLED} {self.resource}" if self.type == UNLABELLED else self.type
        count = f"{self.total}" if self.free is None else f"{self.free} free of {self.total}"
        return f"{name}: {count}" + f", {self.unavailable} unavailable" * bool(self.unavailable)


def is_ready(node: Object) -> bool:
    return condition(node, "Ready").get("status") == "True"


async def count_gpus(client: Client, formats: Sequence[Format]) -> list[GpuCount]:
    nodes, _ = await client.list("Node", "")
    held = await _held(client)
    found: dict[tuple[str, str], list[tuple[int, int, int]]] = {}
    for node in nodes:
        machine, name = NodeInfo.of(node), node["metadata"]["name"]
        usable = is_ready(node) and not (node.get("spec", {}).get("unschedulable") or faulty_taint(node))
        for resource, total in machine.devices.items():
            kind = (gpu_name_of(machine.labels, formats) or "").upper() or UNLABELLED
            free = max(total - (held or Counter())[name, resource], 0)
            found.setdefault((kind, resource), []).append((total, 0, free) if usable else (total, total, 0))
    counts = []
    for key, each in sorted(found.items()):
        totals, unavailable, frees = zip(*each, strict=True)
        known = (None, None) if held is None else (sum(frees), max(frees))
        counts.append(GpuCount(*key, len(each), sum(totals), sum(unavailable), *known))
    return counts


async def _held(client: Client) -> Counter[tuple[str, str]] | None:
    """By node and resource."""
    try:
        pods, _ = await client.list("Pod", None, fields=LIVE, keep=_holding)
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    held: Counter[tuple[str, str]] = Counter()
    for pod in pods:
        held.update({(pod["node"], resource): count for resource, count in pod["devices"].items()})
    return held


def _holding(pod: Object) -> Object:
    counts = {resource: _asked(pod["spec"], resource) for resource in DEVICES}
    return {"node": pod["spec"].get("nodeName"), "devices": {key: n for key, n in counts.items() if n}}


def _asked(spec: Object, resource: str) -> int:
    """As the scheduler counts: an init container runs alone, but for the sidecars that came before it."""

    def of(container: Object) -> int:
        amount = container.get("resources", {}).get("limits", {}).get(resource, "0")
        return int(amount) if amount.isdecimal() else 0

    sidecars = peak = 0
    for each in spec.get("initContainers", ()):
        peak = max(peak, sidecars + of(each))
        sidecars += of(each) if each.get("restartPolicy") == "Always" else 0
    return max(peak, sidecars + sum(map(of, spec["containers"])))
