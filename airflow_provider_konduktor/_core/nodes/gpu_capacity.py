"""Count the cluster's GPUs by type, and how many of them are free."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ignore_status
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import Format
from airflow_provider_konduktor._core.manifests.placement.inventory import DEVICES, NodeInfo, gpu_name_of
from airflow_provider_konduktor._core.nodes.taints import faulty_taint
from airflow_provider_konduktor._core.plan.demand import pod_requests
from airflow_provider_konduktor._core.plan.fit import UNFINISHED_PODS

UNLABELLED = "unlabelled"


@dataclass(frozen=True)
class GpuCount:
    """The accelerators of one type.

    Attributes:
        type: The type in the nodes' label, in capitals, or "unlabelled".
        resource: The extended resource, such as nvidia.com/gpu.
        unavailable: How many are on nodes that are not ready, are cordoned or are tainted as faulty.
        free: How many are available and not held by a pod. None without permission to list all pods.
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
        return f"{name}: {count}, {self.unavailable} unavailable" if self.unavailable else f"{name}: {count}"


def is_ready(node: Object) -> bool:
    return condition(node, "Ready").get("status") == "True"


async def count_gpus(client: Client, formats: Sequence[Format]) -> list[GpuCount]:
    """Return a count for each type of GPU. `formats` are the node labels that can name the type."""
    nodes, _ = await client.list("Node", "")
    in_use = await _gpus_in_use(client)
    # Each row holds one node's total, unavailable and free GPUs.
    rows_by_type: dict[tuple[str, str], list[tuple[int, int, int]]] = defaultdict(list)
    for node in nodes:
        info = NodeInfo.of(node)
        usable = is_ready(node) and not (node.get("spec", {}).get("unschedulable") or faulty_taint(node))
        for resource, total in info.devices.items():
            gpu_type = (gpu_name_of(info.labels, formats) or "").upper() or UNLABELLED
            free = max(total - (in_use or Counter())[node["metadata"]["name"], resource], 0)
            rows_by_type[gpu_type, resource].append((total, 0, free) if usable else (total, total, 0))
    counts = []
    for key, rows in sorted(rows_by_type.items()):
        totals, unavailable, frees = zip(*rows, strict=True)
        all_free, most_free = (None, None) if in_use is None else (sum(frees), max(frees))
        counts.append(GpuCount(*key, len(rows), sum(totals), sum(unavailable), all_free, most_free))
    return counts


async def _gpus_in_use(client: Client) -> Counter[tuple[str, str]] | None:
    """Return how many GPUs pods hold, by node and resource, or None if pods may not be listed."""
    with ignore_status(403):
        pods, _ = await client.list("Pod", None, fields=UNFINISHED_PODS, transform=_node_and_devices)
        in_use: Counter[tuple[str, str]] = Counter()
        for pod in pods:
            in_use.update({(pod["node"], resource): count for resource, count in pod["devices"].items()})
        return in_use
    return None


def _node_and_devices(pod: Object) -> Object:
    requests = pod_requests(pod["spec"])
    return {"node": pod["spec"].get("nodeName"), "devices": {key: requests[key] // 1000 for key in DEVICES}}
