"""This module describes the nodes and Kueue flavors on which a GPU job can be placed."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import TOPOLOGY_LABEL, TPU_LABEL, Format
from airflow_provider_konduktor._core.spec.accelerators import AMD, NEURON, NVIDIA, TPU

Labels = Mapping[str, str]
MAX_LISTED = 20
DEVICES = (NVIDIA, AMD, TPU, NEURON)


@dataclass(frozen=True)
class NodeInfo:
    """This holds a node's labels, and its allocatable count of each kind of accelerator."""

    labels: Labels
    devices: Mapping[str, int]

    @classmethod
    def of(cls, node: Object) -> "NodeInfo":
        offered = node.get("status", {}).get("allocatable", {})
        counts = {name: offered.get(name, "0") for name in DEVICES}
        devices = {name: int(count) for name, count in counts.items() if count.isdecimal() and int(count)}
        return cls(node["metadata"].get("labels", {}), devices)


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
