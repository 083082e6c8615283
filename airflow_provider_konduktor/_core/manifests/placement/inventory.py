"""This module describes the nodes and Kueue flavors on which a job can be placed."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import TOPOLOGY_LABEL, TPU_LABEL, Format
from airflow_provider_konduktor._core.spec.accelerators import AMD, NEURON, NVIDIA, TPU

Labels = Mapping[str, str]
MAX_LISTED = 20
DEVICES = (NVIDIA, AMD, TPU, NEURON)
# These distributions give a node a providerID although no cloud provides it.
NO_CLOUD = ("", "k3s", "kind", "rke2")


@dataclass(frozen=True)
class NodeInfo:
    """This holds what decides whether a pod can run on a node.

    Attributes:
        devices: Its allocatable count of each kind of accelerator.
        allocatable: All of its allocatable resources, as Kubernetes writes them.
        taints: Those that keep pods off it, which includes being cordoned or not ready.
        is_in_cloud: Whether a cloud provides it, and so may provide other nodes when a pod needs them.
    """

    labels: Labels
    devices: Mapping[str, int]
    name: str = ""
    allocatable: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Object, ...] = ()
    is_in_cloud: bool = False

    @classmethod
    def of(cls, node: Object) -> "NodeInfo":
        offered, spec = node.get("status", {}).get("allocatable", {}), node.get("spec", {})
        counts = {name: offered.get(name, "0") for name in DEVICES}
        devices = {name: int(count) for name, count in counts.items() if count.isdecimal() and int(count)}
        taints = tuple(taint for taint in spec.get("taints", ()) if taint["effect"] != "PreferNoSchedule")
        is_in_cloud = spec.get("providerID", "").partition(":")[0] not in NO_CLOUD
        metadata = node["metadata"]
        return cls(metadata.get("labels", {}), devices, metadata["name"], offered, taints, is_in_cloud)


@dataclass(frozen=True)
class Inventory:
    """An Inventory holds the cluster's nodes, and the node labels of each Kueue flavor by name.

    Either is None if it could not be listed.
    """

    nodes: list[NodeInfo] | None = None
    flavors: Mapping[str, Labels] | None = None

    def describe(self, formats: Iterable[Format]) -> str:
        """Return a sentence that lists the cluster's accelerators."""
        formats = list(formats)
        kinds: Counter[str] = Counter()
        for node in self.nodes or ():
            name = gpu_name_of(node.labels, formats)
            for resource, count in node.devices.items():
                kinds[f"{count} {name or f'unlabelled {resource}'}"] += 1
            if name and not node.devices:
                kinds[f"no working {name}"] += 1
        common = kinds.most_common(MAX_LISTED)
        found = [f"{count} {'nodes' if count > 1 else 'node'} with {kind}" for kind, count in common]
        for flavor, labels in list((self.flavors or {}).items())[:MAX_LISTED]:
            if name := gpu_name_of(labels, formats):
                found.append(f"the Kueue flavor {flavor} for {name}")
        return f"The cluster has {'; '.join(found) or 'no node with a GPU or a TPU'}."


def gpu_name_of(labels: Labels, formats: Iterable[Format]) -> str | None:
    """Return the name of the GPU or TPU that a node's labels give, or None."""
    if TPU_LABEL in labels:
        return f"{labels[TPU_LABEL]} ({labels.get(TOPOLOGY_LABEL, 'no topology')})"
    return next(filter(None, (each.read(labels) for each in formats)), None)
