"""Tell whether an entry has room in a cluster, from its nodes, its pods and Kueue's quotas.

Each of those may be unreadable, and an autoscaler, a preemption or a cohort may make room that they do not
show. An entry is called full or impossible only if none of that applies.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, ignore_status
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.entries import Entry
from airflow_provider_konduktor._core.manifests.placement.affinity import allows
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory, NodeInfo
from airflow_provider_konduktor._core.manifests.placement.spot import selects_spot
from airflow_provider_konduktor._core.plan.demand import (
    Amounts,
    Demand,
    amount,
    amounts,
    describe_amount,
    pod_requests,
)

UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"


class Room(IntEnum):
    """Says whether an entry has room. The values go from best to worst."""

    FREE = auto()
    UNKNOWN = auto()
    FULL = auto()
    NEVER = auto()
    UNREACHABLE = auto()


@dataclass(frozen=True)
class Fit:
    """Whether an entry has room.

    Attributes:
        reason: A sentence for the log, if it has none.
        waiting: How many other jobs are waiting in its queue, unless that is known to have quota for it.
    """

    room: Room
    reason: str = ""
    waiting: int | None = None


async def read_fits(
    client: Client,
    namespace: str,
    inventory: Inventory,
    items: Mapping[Entry, Object],
    own_label: tuple[str, str],
    waits_in: str | None = None,
) -> dict[Entry, Fit]:
    """Return the fit of each entry's JobSet or Deployment.

    The pods that have `own_label` are the job's, and so is one of the Workloads in the queue `waits_in`.
    """
    in_use, is_complete = await _in_use(client, namespace, own_label) if inventory.nodes else ({}, False)
    fits = {}
    for entry, item in items.items():
        demand = Demand.of(item)
        may_grow = entry.has_autoscaler or any(node.is_in_cloud for node in inventory.nodes or ())
        on_nodes = _fit_on_nodes(demand, inventory.nodes or [], in_use, is_complete, may_grow)
        in_queue = await _fit_in_queue(client, namespace, demand, inventory, demand.queue == waits_in)
        worst = max(filter(None, (in_queue, on_nodes)), key=lambda fit: fit.room, default=Fit(Room.UNKNOWN))
        fits[entry] = replace(worst, waiting=in_queue.waiting if in_queue else None)
    return fits


def too_large_warnings(item: Object, nodes: list[NodeInfo]) -> list[str]:
    """Return a warning if a JobSet's or a Deployment's pods fit on none of the nodes that exist."""
    found = {describe_too_large(pod, nodes): None for pod in conventions.pod_specs(item)}
    return [f"{text} It waits until a larger node is added." for text in found if text]


def no_spot_warnings(item: Object, nodes: list[NodeInfo]) -> list[str]:
    pods = filter(selects_spot, conventions.pod_specs(item))
    is_unmet = any(not any(allows(pod, node.labels) for node in nodes) for pod in pods)
    return ["No spot node suits it now, so it waits for one to be added."] if is_unmet else []


def describe_too_large(pod: Object, nodes: Iterable[NodeInfo]) -> str | None:
    """Return a sentence if the pod asks for more than any node has that its labels allow."""
    requests = pod_requests(pod)
    offers = [amounts(node.allocatable) for node in nodes if allows(pod, node.labels)]
    if not offers or any(requests <= offer for offer in offers):
        return None
    for resource, asked in requests.items():
        if asked > (most := max(offer[resource] for offer in offers)):
            return (
                f"Each pod asks for {describe_amount(resource, asked)}, which is more than any node has. "
                f"The largest that it may use has {describe_amount(resource, most)}."
            )
    asked_for = " and ".join(describe_amount(*pair) for pair in requests.items())
    return f"Each pod asks for {asked_for}, which is more than any one node has."


def _fit_on_nodes(
    demand: Demand, nodes: list[NodeInfo], in_use: Mapping[str, Amounts], is_complete: bool, may_grow: bool
) -> Fit | None:
    """Return what the nodes show, or None if they show nothing."""
    allowed = [node for node in nodes if allows(demand.pod, node.labels)]
    untainted = [node for node in allowed if all(_tolerates(demand.pod, taint) for taint in node.taints)]
    if not nodes:
        return None
    if _pods_that_fit(demand, untainted, in_use) >= demand.needed:
        return Fit(Room.FREE) if is_complete else None
    if may_grow:
        return Fit(Room.UNKNOWN)
    if not allowed:
        return Fit(Room.NEVER, "No node has the labels that it needs.")
    if (most := _pods_that_fit(demand, allowed, {})) < demand.needed:
        too_few = f"Even with nothing else on them, the nodes hold only {most} of its {demand.needed} pods."
        return Fit(Room.NEVER, describe_too_large(demand.pod, allowed) or too_few)
    return Fit(Room.UNKNOWN) if demand.may_preempt else Fit(Room.FULL, "Its nodes are in use or unavailable.")


def _pods_that_fit(demand: Demand, nodes: list[NodeInfo], in_use: Mapping[str, Amounts]) -> int:
    free = (amounts(node.allocatable) - in_use.get(node.name, Amounts()) for node in nodes)
    requests = demand.requests.items()
    return sum(min((each[name] // asked for name, asked in requests), default=demand.needed) for each in free)


def _tolerates(pod: Object, taint: Object) -> bool:
    return any(
        each.get("key", taint["key"]) == taint["key"]
        and each.get("effect", taint["effect"]) == taint["effect"]
        and (each.get("operator") == "Exists" or each.get("value", "") == taint.get("value", ""))
        for each in pod.get("tolerations", ())
    )


async def _in_use(
    client: Client, namespace: str, own_label: tuple[str, str]
) -> tuple[dict[str, Amounts], bool]:
    """Return what pods hold on each node, and whether that counts the pods of other namespaces too."""

    def holding(pod: Object) -> Object:
        is_own = (
            pod["metadata"]["namespace"] == namespace
            and own_label in pod["metadata"].get("labels", {}).items()
        )
        return {
            "node": None if is_own else pod["spec"].get("nodeName"),
            "requests": pod_requests(pod["spec"]),
        }

    in_use: dict[str, Amounts] = defaultdict(Amounts)
    for scope in (None, namespace):
        with ignore_status(403):
            for pod in (await client.list("Pod", scope, fields=UNFINISHED_PODS, transform=holding))[0]:
                in_use[pod["node"]] += pod["requests"]
            return in_use, scope is None
    return in_use, False


async def _fit_in_queue(
    client: Client, namespace: str, demand: Demand, inventory: Inventory, is_own: bool
) -> Fit | None:
    """Return what Kueue shows, or None if it shows nothing."""
    if not demand.queue:
        return None
    try:
        await client.path("LocalQueue", namespace)
        local = await client.find("LocalQueue", namespace, demand.queue)
    except ApiError as error:
        if error.status not in (403, 404):  # With no Kueue, the queue has no effect.
            raise
        return None
    if local is None:
        return Fit(Room.NEVER, f"There is no LocalQueue {namespace}/{demand.queue}.")
    waiting = max(local.get("status", {}).get("pendingWorkloads", 0) - is_own, 0)
    full = Fit(Room.FULL, f"The queue {demand.queue} has no free quota for it.", waiting)
    unknown = Fit(Room.UNKNOWN, waiting=waiting)
    shared = None
    with ignore_status(403):
        shared = await client.find("ClusterQueue", "", local["spec"]["clusterQueue"])
    if shared is None:
        # Jobs that wait are then the only sign. In the job's own queue, all may want what it asks for now.
        return full if waiting and not (is_own or demand.may_preempt) else unknown
    is_blocked = waiting and shared["spec"].get("queueingStrategy") == "StrictFIFO"
    reserved = shared.get("status", {}).get("flavorsReservation") or []
    if not is_blocked and _has_quota(demand, shared, inventory, reserved):
        return Fit(Room.FREE)
    may_borrow = shared["spec"].get("cohortName") or shared["spec"].get("cohort")
    if not (may_borrow or _has_quota(demand, shared, inventory, [])):
        return Fit(Room.NEVER, f"It asks for more than the whole quota of the queue {demand.queue}.")
    # A priority that has not got the job into its own queue will not get it in with another entry.
    return unknown if (demand.may_preempt and not is_own) or (may_borrow and not waiting) else full


def _has_quota(demand: Demand, queue: Object, inventory: Inventory, reservations: list[Object]) -> bool:
    """Return whether each resource group of a ClusterQueue has a flavor with enough nominal quota left."""
    used = {
        (flavor["name"], each["name"]): each["total"]
        for flavor in reservations
        for each in flavor["resources"]
    }

    def has_room(flavor: Object) -> bool:
        labels = (inventory.flavors or {}).get(flavor["name"], {})
        return allows(demand.pod, labels, only_its_keys=True) and all(
            demand.requests[each["name"]] * demand.count
            <= max(amount(each["nominalQuota"]) - amount(used.get((flavor["name"], each["name"]), "0")), 0)
            for each in flavor["resources"]
        )

    groups = queue["spec"].get("resourceGroups", ())
    needed = (group for group in groups if demand.requests.keys() & set(group["coveredResources"]))
    return all(any(map(has_room, group["flavors"])) for group in needed)
