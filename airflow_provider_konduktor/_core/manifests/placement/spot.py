"""This module makes a pod require spot nodes, or avoid them, by the labels that each platform sets."""

from dataclasses import dataclass

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.placement.affinity import Placement, Term, required_terms
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory
from airflow_provider_konduktor._core.spec.layers import Layers


@dataclass(frozen=True)
class Platform:
    """How one platform labels its nodes.

    Attributes:
        autoscalers: Its names in the `autoscaler` setting.
        prefix: What the keys of its nodes' labels begin with.
        spot: A node is a spot node if it has any one of these labels.
        on_demand: The labels that mark its other nodes, where it has any.
    """

    autoscalers: tuple[str, ...]
    prefix: str
    spot: Term
    on_demand: Term


KARPENTER_TYPE, EKS_TYPE = "karpenter.sh/capacity-type", "eks.amazonaws.com/capacityType"
AKS_PRIORITY = "kubernetes.azure.com/scalesetpriority"
PLATFORMS = (
    Platform(
        ("karpenter", "eks"),
        "karpenter.sh/",
        {KARPENTER_TYPE: ["spot"]},
        {KARPENTER_TYPE: ["on-demand", "reserved"]},
    ),
    Platform(("eks",), EKS_TYPE, {EKS_TYPE: ["SPOT"]}, {EKS_TYPE: ["CAPACITY_BLOCK", "ON_DEMAND"]}),
    Platform(
        ("gke",),
        "cloud.google.com/gke-",
        {"cloud.google.com/gke-spot": ["true"], "cloud.google.com/gke-preemptible": ["true"]},
        {},
    ),
    Platform((), "kubernetes.azure.com/", {AKS_PRIORITY: ["spot"]}, {AKS_PRIORITY: ["regular"]}),
)
SPOT_LABELS = {key: values for platform in PLATFORMS for key, values in platform.spot.items()}


def place_by_spot(pod: Object, use_spot: bool, inventory: Inventory, layers: Layers) -> None:
    """Add the node affinity for `use_spot` to a pod's spec, and the tolerations of spot nodes' taints."""
    platforms = _platforms_in_use(inventory, layers)
    spot = {key: values for platform in platforms for key, values in platform.spot.items()}
    if not use_spot:
        Placement(excluded=spot).apply(pod)
        return
    on_demand = {key: values for platform in platforms for key, values in platform.on_demand.items()}
    Placement(terms=[{key: values} for key, values in spot.items()], excluded=on_demand).apply(pod)
    # AKS always taints a spot node with its label's key. Elsewhere an administrator usually does the same.
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in spot]
    pod["tolerations"] = [*pod.get("tolerations", ()), *tolerations]


def _platforms_in_use(inventory: Inventory, layers: Layers) -> list[Platform]:
    """Return the platforms that the cluster is known to use, or else all.

    GKE Autopilot refuses a pod that names another platform's label.
    """
    seen = [*(node.labels for node in inventory.nodes or ()), *(inventory.flavors or {}).values()]
    keys, autoscaler = {key for labels in seen for key in labels}, layers.last("autoscaler")
    # Karpenter's pools may all be empty, in a cluster whose only nodes are a managed node group.
    if any(key.startswith(("eks.amazonaws.com/", "kubernetes.azure.com/")) for key in keys):
        keys.add(KARPENTER_TYPE)
    known = [
        platform
        for platform in PLATFORMS
        if autoscaler in platform.autoscalers or any(key.startswith(platform.prefix) for key in keys)
    ]
    return known or list(PLATFORMS)


def selects_spot(pod: Object) -> bool:
    """Return whether the pod's nodeSelector or node affinity asks for a spot node by its label."""
    pairs = list(pod.get("nodeSelector", {}).items())
    for term in required_terms(pod):
        wanted = (each for each in term.get("matchExpressions", ()) if each["operator"] == "In")
        pairs += [(each["key"], value) for each in wanted for value in each["values"]]
    return any(value in SPOT_LABELS.get(key, ()) for key, value in pairs)
