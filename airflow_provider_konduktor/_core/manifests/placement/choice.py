"""Which labels to ask for, and what the log says of that."""

import re
from collections.abc import Iterable, Iterator

from airflow_provider_konduktor._core.manifests.placement import gpu_labels
from airflow_provider_konduktor._core.manifests.placement.affinity import Placement, Term, term_of
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import ANY_NODE, FORMATS, Format
from airflow_provider_konduktor._core.manifests.placement.gpu_matcher import GpuMatcher, Pair
from airflow_provider_konduktor._core.manifests.placement.gpu_names import SMALLER, is_named, may_be
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory, Labels
from airflow_provider_konduktor._core.spec.accelerators import TPU, Accelerators
from airflow_provider_konduktor._core.spec.layers import Layers

HELP = "See docs/accelerators.md."


def place(wanted: Accelerators, inventory: Inventory, layers: Layers, queued: bool) -> Placement:
    if layers.last("accelerator_label") == ANY_NODE:
        return Placement(wanted.resource)
    if wanted.resource == TPU:
        return _place_tpu(wanted, inventory)
    return _Search(wanted, inventory, layers, queued).placement()


def _place_tpu(wanted: Accelerators, inventory: Inventory) -> Placement:
    """By a selector, which is what GKE makes a TPU pool from."""
    selector = {gpu_labels.TPU_LABEL: wanted.names[0].lower()}
    selector |= {gpu_labels.TOPOLOGY_LABEL: wanted.topology} if wanted.topology else {}
    placement, nodes = Placement(TPU, selector), inventory.nodes
    if nodes is not None and not any(selector.items() <= node.labels.items() for node in nodes):
        placement.warnings.append(_nothing_matches(wanted, inventory, FORMATS))
    return placement


def _nothing_matches(wanted: Accelerators, inventory: Inventory, formats: Iterable[Format]) -> str:
    return f"No node has {wanted} now, so the job waits for one to be added. {inventory.described(formats)}"


class _Search:
    def __init__(self, wanted: Accelerators, inventory: Inventory, layers: Layers, queued: bool) -> None:
        self._wanted = wanted
        self._inventory = inventory
        self._queued = queued
        self._label: str | None = layers.last("accelerator_label")
        self._formats = gpu_labels.formats_for(self._label)
        self._judge = judge = GpuMatcher(wanted.names, self._formats, inventory, queued)
        # The task's own selector may spell a value that is known from nowhere else.
        selectors = layers.all("pod_config", "spec", "nodeSelector")
        self._selector = {key: value for each in selectors for key, value in each.items() if value}
        nodes, flavors = inventory.nodes or (), inventory.flavors or {}
        self._seen: list[Labels] = [*(node.labels for node in nodes), *flavors.values(), self._selector]
        self._found = bool(judge.right or True in judge.flavors.values() or judge.verdict(self._selector))
        keys, autoscaler = {key for labels in self._seen for key in labels}, layers.last("autoscaler")
        self._possible = [each for each in self._formats if self._label or wanted.resource in each.resources]
        self._of_platform = [each for each in self._possible if each.is_of_platform(autoscaler, keys)]
        self._in_use = [each for each in self._formats if each.key in keys or each in self._of_platform]

    def placement(self) -> Placement:
        wanted, judge = self._wanted, self._judge
        offered = {resource for node in judge.right for resource in node.devices}
        # A name that we have not heard of does not tell whose it is.
        result = Placement(offered.pop() if len(offered) == 1 else wanted.resource)
        formats = self._formats_to_use()
        excluded = [*judge.labels_of_wrong_flavors(), *judge.labels_of_lookalikes()]
        if not self._found and (reason := self._reason_to_ask_for_nothing()):
            result.excluded = term_of([*excluded, *self._known_to_be_wrong(formats)])
            result.warnings.append(f"{reason} The job may get another GPU than {wanted}. {HELP}")
            return result
        if self._queued and self._inventory.flavors is None:
            excluded += self._known_to_be_wrong(formats)
        choices = [self._terms(name, formats) for name in wanted.names]
        result.terms = [term for terms in choices for term in terms]
        result.excluded, result.preferred = term_of(excluded), choices[:-1]
        self._tell(result)
        return result

    def _formats_to_use(self) -> list[Format]:
        """All that could apply, unless the cluster shows which it has."""
        sure = self._found or self._queued or any(each.only_own_keys for each in self._of_platform)
        if self._in_use and sure:
            return self._in_use
        # Karpenter tries the terms in order.
        return self._in_use + [each for each in self._possible if each not in self._in_use]

    def _reason_to_ask_for_nothing(self) -> str | None:
        """Where a label that we asked for might never be on any node, though the right GPU is."""
        if self._label:
            return None
        nodes, flavors = self._inventory.nodes or (), self._inventory.flavors
        labelled = [self._judge.verdict(node.labels) is not None for node in nodes if node.devices]
        if labelled and not any(labelled):
            return "No node has a label that names its GPU."
        opaque = flavors is None or any(
            flavors[name] and self._judge.flavors[name] is None for name in flavors
        )
        if self._queued and opaque and not (all(labelled) and (labelled or self._of_platform)):
            return "The queue's flavors choose the node, and which GPUs they have could not be told."
        return None

    def _terms(self, name: str, formats: list[Format]) -> list[Term]:
        terms = [self._term(name, each) for each in formats]
        for labels, names_the_gpu in self._judge.flavors_called(name):
            if names_the_gpu or not self._in_use:
                terms.append(term_of(labels.items()))
        return terms

    def _term(self, name: str, label: Format) -> Term:
        seen = (each[label.key] for each in self._seen if is_named(name, label.read(each) or ""))
        term = {label.key: sorted({*seen, *label.guesses(name)})}
        if label.memory_key and (size := re.fullmatch(rf"(?:{'|'.join(SMALLER)})-(\d+)GB", name)):
            term[label.memory_key] = [str(int(size[1]) * 1024)]
        return term

    def _known_to_be_wrong(self, formats: list[Format]) -> Iterator[Pair]:
        names = self._wanted.names
        for each in formats:
            right = {value for name in names for value in self._term(name, each)[each.key]}
            values = {labels[each.key] for labels in self._seen if labels.get(each.key)}
            if not self._found:
                # A label that says less than the task does may be on the right node.
                vague = {value for value in each.values for name in names if may_be(name, value)}
                values |= set(each.values) - (set() if each.exact else vague)
            yield from {(each.key, value) for value in values - right} - self._judge.taken

    def _tell(self, result: Placement) -> None:
        wanted, right = self._wanted, self._judge.right
        fit = [node for node in right if node.devices.get(result.resource, 0) >= wanted.count]
        named_flavor = any(next(self._judge.flavors_called(name), None) for name in wanted.names)
        if self._judge.verdict(self._selector) is False:
            result.warnings.append(f"pod_config's nodeSelector names another GPU than {wanted}. Remove one.")
        elif fit:
            keys = [each.key for each in self._formats]
            labels = sorted(
                {f"{key}={node.labels[key]}" for node in fit for key in keys if key in node.labels}
            )
            result.notes.append(f"{wanted} is on nodes labelled {', '.join(labels[:5])}.")
        elif self._inventory.nodes is None:
            if not self._found:
                result.notes.append(f"With no list of nodes, {wanted} is sought by its usual labels. {HELP}")
        elif right or not named_flavor:
            result.warnings.append(_nothing_matches(wanted, self._inventory, self._formats))
