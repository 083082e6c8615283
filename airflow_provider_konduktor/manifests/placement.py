"""Choose the nodes that have a task's accelerators, from whatever is known of the cluster."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from airflow_provider_konduktor.manifests import gpu_labels
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.manifests.gpu_labels import FORMATS, NAMES, Format
from airflow_provider_konduktor.manifests.gpu_names import SMALLER, is_named
from airflow_provider_konduktor.manifests.inventory import Inventory, Labels
from airflow_provider_konduktor.spec.accelerators import TPU, Accelerators
from airflow_provider_konduktor.spec.layers import Layers

# A node has one of the values of every key.
Term = dict[str, list[str]]
ANY_NODE = "none"
HELP = "See docs/accelerators.md."


@dataclass
class Placement:
    """A node must fit one of `terms`, if there are any, and have none of `excluded`.

    Attributes:
        preferred: The terms of each alternative but the last, with the best first.
    """

    resource: str
    selector: dict[str, str] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    excluded: Term = field(default_factory=dict)
    preferred: list[list[Term]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def apply(self, pod: Object) -> None:
        """Whatever the pod already asks of its node still holds."""
        if self.selector:
            pod["nodeSelector"] = pod.get("nodeSelector", {}) | self.selector
        if not (self.terms or self.excluded):
            return
        affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        required["nodeSelectorTerms"] = [
            own | {"matchExpressions": own.get("matchExpressions", []) + self._expressions(term)}
            for own in required.get("nodeSelectorTerms") or [{}]
            for term in self.terms or [{}]
        ]
        for place, terms in enumerate(self.preferred):
            affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).extend(
                {
                    "weight": 100 - place * 100 // len(self.preferred),
                    "preference": {"matchExpressions": _in(term)},
                }
                for term in terms
            )

    def _expressions(self, term: Term) -> list[Object]:
        # Kueue drops the keys that a flavor lacks, and takes a term with none left to match. So each term
        # must rule out the wrong flavors by their own keys.
        return _in(term) + _in(
            {key: values for key, values in self.excluded.items() if key not in term}, "NotIn"
        )


def _in(term: Term, operator: str = "In") -> list[Object]:
    return [{"key": key, "operator": operator, "values": list(values)} for key, values in term.items()]


def place(wanted: Accelerators, inventory: Inventory, layers: Layers, queued: bool) -> Placement:
    label = layers.last("accelerator_label")
    if label == ANY_NODE:
        return Placement(wanted.resource)
    if wanted.resource == TPU:
        return _place_tpu(wanted, inventory)
    return _Search(wanted, inventory, layers, queued).placement()


def _place_tpu(wanted: Accelerators, inventory: Inventory) -> Placement:
    """By a selector, which is what GKE makes a TPU pool from."""
    selector = {gpu_labels.TPU_LABEL: wanted.names[0].lower()}
    selector |= {gpu_labels.TOPOLOGY_LABEL: wanted.topology} if wanted.topology else {}
    placement = Placement(TPU, selector)
    if inventory.nodes is not None and not any(
        selector.items() <= each.labels.items() for each in inventory.nodes
    ):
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
        self._autoscaler: str | None = layers.last("autoscaler")
        self._formats = [gpu_labels.custom_format(self._label)] if self._label else list(FORMATS)
        self._nodes = inventory.nodes or []
        self._right = [node for node in self._nodes if self._verdict(node.labels)]
        self._flavors = dict(inventory.flavors or {})
        # The task's own selector may spell a value that is known from nowhere else.
        selectors = layers.all("pod_config", "spec", "nodeSelector")
        self._seen: list[Labels] = [node.labels for node in self._nodes] + [
            *self._flavors.values(),
            *selectors,
        ]

    def placement(self) -> Placement:
        wanted, offered = self._wanted, {resource for node in self._right for resource in node.devices}
        # A name that we have not heard of does not tell whose it is.
        result = Placement(offered.pop() if len(offered) == 1 else wanted.resource)
        verdicts = {name: self._flavor_verdict(name, labels) for name, labels in self._flavors.items()}
        found = bool(self._right) or True in verdicts.values() or any(map(self._verdict, self._seen))
        formats = self._formats_to_use(found)
        result.excluded = self._wrong_flavors(verdicts)
        if not found and (reason := self._reason_to_guess_nothing(verdicts)):
            result.excluded = _joined([result.excluded, self._known_to_be_wrong(formats)])
            result.warnings.append(f"{reason} The job may get another GPU than {wanted}. {HELP}")
            return result
        if self._queued and self._inventory.flavors is None:
            result.excluded = self._known_to_be_wrong(formats, with_catalogue=not found)
        choices = [self._terms(name, formats) for name in wanted.names]
        result.terms = _simplified([term for terms in choices for term in terms])
        result.preferred = choices[:-1]
        self._tell(result, found)
        return result

    def _tell(self, result: Placement, found: bool) -> None:
        wanted = self._wanted
        fit = [node for node in self._right if node.devices.get(result.resource, 0) >= wanted.count]
        if fit:
            labels = {
                f"{f.key}={node.labels[f.key]}" for node in fit for f in self._formats if f.key in node.labels
            }
            result.notes.append(f"{wanted} is on nodes labelled {', '.join(sorted(labels)[:5])}.")
        elif self._inventory.nodes is None:
            if not found:
                result.notes.append(f"With no list of nodes, {wanted} is sought by its usual labels. {HELP}")
        elif self._right or not any(map(self._is_chosen_by_name, self._flavors)):
            result.warnings.append(_nothing_matches(wanted, self._inventory, self._formats))

    def _verdict(self, labels: Labels) -> bool | None:
        """Whether they name what is wanted. None if they name no GPU."""
        names = [name for each in self._formats if (name := each.read(labels))]
        return any(map(self._is_wanted, names)) if names else None

    def _is_wanted(self, label: str) -> bool:
        return any(is_named(name, label) for name in self._wanted.names)

    def _formats_to_use(self, found: bool) -> list[Format]:
        """All that could apply, unless the cluster shows which it has. Some platforms refuse other keys."""
        keys = {key for labels in self._seen for key in labels}
        possible = [each for each in self._formats if self._label or self._wanted.resource in each.resources]
        hinted = [
            each
            for each in possible
            if each.platform
            and (
                self._autoscaler == each.platform[0] or any(key.startswith(each.platform[1]) for key in keys)
            )
        ]
        used = [each for each in self._formats if each.key in keys or each in hinted]
        return used if used and (found or hinted or self._queued) else possible

    def _reason_to_guess_nothing(self, verdicts: dict[str, bool | None]) -> str | None:
        """Where a label that we asked for might never be on any node, though the right GPU is."""
        if self._label:
            return None
        labelled = [self._verdict(node.labels) is not None for node in self._nodes if node.devices]
        opaque = self._inventory.flavors is None or any(
            verdict is None and self._flavors[name] for name, verdict in verdicts.items()
        )
        if labelled and not any(labelled):
            return "No node has a label that names its GPU."
        if self._queued and opaque and not (all(labelled) and (labelled or self._autoscaler)):
            return "The queue's flavors choose the node, and which GPUs they have could not be told."
        return None

    def _terms(self, name: str, formats: list[Format]) -> list[Term]:
        terms = []
        for each in formats:
            seen = (labels[each.key] for labels in self._seen if is_named(name, each.read(labels) or ""))
            terms.append({each.key: sorted({*seen, *each.guesses(name)})})
            if each.memory_key and (size := re.fullmatch(rf"(?:{'|'.join(SMALLER)})-(\d+)GB", name)):
                terms[-1][each.memory_key] = [str(int(size[1]) * 1024)]
        for flavor, labels in self._flavors.items():
            if self._is_chosen_by_name(flavor) and any(
                is_named(name, text) for text in (flavor, *labels.values())
            ):
                terms.append({key: [value] for key, value in labels.items()})
        return terms

    def _flavor_verdict(self, name: str, labels: Labels) -> bool | None:
        """By its labels, else by those of its nodes, else by what it and its labels are called."""
        if not labels or (verdict := self._verdict(labels)) is not None:
            return verdict if labels else None
        if verdicts := self._verdicts_of_nodes(labels):
            # With none of the right kind up anywhere, this flavor's pool of them may have scaled to zero.
            return True in verdicts or (False if self._right else None)
        if not self._queued:
            return None
        texts = (name, *labels.values())
        if any(map(self._is_wanted, texts)):
            return True
        return False if any(is_named(known, text) for known in NAMES for text in texts) else None

    def _verdicts_of_nodes(self, labels: Labels) -> set[bool | None]:
        return {
            self._verdict(node.labels) for node in self._nodes if labels.items() <= node.labels.items()
        } - {None}

    def _is_chosen_by_name(self, flavor: str) -> bool:
        labels = self._flavors[flavor]
        has_evidence = self._verdict(labels) is not None or self._verdicts_of_nodes(labels)
        return not has_evidence and bool(self._flavor_verdict(flavor, labels))

    def _wrong_flavors(self, verdicts: dict[str, bool | None]) -> Term:
        """For each, a label that nothing which may be right has."""
        others = [self._flavors[name] for name, verdict in verdicts.items() if verdict is not False]
        taken = {
            pair for labels in (*others, *(node.labels for node in self._right)) for pair in labels.items()
        }
        keys, found = [each.key for each in self._formats], []
        for name in (name for name, verdict in verdicts.items() if verdict is False):
            pairs = [pair for pair in self._flavors[name].items() if pair not in taken]
            found += [
                {key: [value]} for key, value in [pair for pair in pairs if pair[0] in keys] or pairs[:1]
            ]
        return _joined(found)

    def _known_to_be_wrong(self, formats: list[Format], with_catalogue: bool = True) -> Term:
        found = []
        for each in formats:
            right = {value for name in self._wanted.names for value in self._terms(name, [each])[0][each.key]}
            seen = {labels[each.key] for labels in self._seen if labels.get(each.key)}
            if wrong := seen.union(each.values if with_catalogue else ()) - right:
                found.append({each.key: sorted(wrong)})
        return _joined(found)


def _joined(terms: Iterable[Term]) -> Term:
    values: defaultdict[str, set[str]] = defaultdict(set)
    for term in terms:
        for key, each in term.items():
            values[key].update(each)
    return {key: sorted(each) for key, each in values.items()}


def _simplified(terms: list[Term]) -> list[Term]:
    """One term for each key, where a term has no other."""
    single = _joined(term for term in terms if len(term) == 1)
    return [{key: values} for key, values in single.items()] + [term for term in terms if len(term) > 1]
