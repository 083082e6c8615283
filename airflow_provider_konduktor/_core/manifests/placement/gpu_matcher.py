"""Whether a node, or one of Kueue's flavors, has the GPU that is wanted."""

from collections.abc import Iterator, Sequence

from airflow_provider_konduktor._core.manifests.placement.gpu_labels import NAMES, Format
from airflow_provider_konduktor._core.manifests.placement.gpu_names import is_named, may_be, rules_out
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory, Labels

Pair = tuple[str, str]


class GpuMatcher:
    """A verdict is None where nothing tells.

    Attributes:
        right: The nodes that have it.
        taken: Every label of theirs, none of which may be ruled out.
        flavors: The verdict on each, by name.
    """

    def __init__(
        self, names: Sequence[str], formats: list[Format], inventory: Inventory, queued: bool
    ) -> None:
        self._names = names
        self._formats = formats
        self._labels = inventory.flavors or {}
        self._nodes = [(node, self.verdict(node.labels)) for node in inventory.nodes or ()]
        self.right = [node for node, verdict in self._nodes if verdict]
        self.taken = {pair for node in self.right for pair in node.labels.items()}
        self.flavors = {name: self.verdict(labels) for name, labels in self._labels.items()}
        self._by_name: list[str] = []
        # What follows is inference, which only a job that a flavor will bind has need of.
        if queued:
            self._infer_flavors()

    def verdict(self, labels: Labels) -> bool | None:
        """One label must name it, and no more exact one may say that it is a slice or another size."""
        said = [text for each in self._formats if (text := each.read(labels))]
        if not said:
            return None
        return any(
            any(is_named(name, text) for text in said) and not any(rules_out(name, text) for text in said)
            for name in self._names
        )

    def _infer_flavors(self) -> None:
        with_wrong_nodes = []
        for name, labels in self._labels.items():
            if not labels or self.flavors[name] is not None:
                continue
            verdicts = {verdict for node, verdict in self._nodes if labels.items() <= node.labels.items()}
            texts = (name, *labels.values())
            if True in verdicts:
                self.flavors[name] = True
            elif any(map(self.is_wanted, texts)):
                self.flavors[name] = True
                self._by_name.append(name)
            elif any(is_named(known, text) for known in NAMES for text in texts):
                self.flavors[name] = False
            elif False in verdicts:
                with_wrong_nodes.append(name)
        # Unless the right GPU is known to be elsewhere, such a flavor may have a pool of it that is empty.
        if self.right or True in self.flavors.values():
            self.flavors |= dict.fromkeys(with_wrong_nodes, False)

    def flavors_called(self, name: str) -> Iterator[tuple[Labels, bool]]:
        """The labels of each flavor that only its words make right, and whether one of them says so."""
        for flavor in self._by_name:
            labels = self._labels[flavor]
            if telling := {key: value for key, value in labels.items() if is_named(name, value)}:
                yield telling, True
            elif is_named(name, flavor):
                yield labels, False

    def labels_of_wrong_flavors(self) -> Iterator[Pair]:
        """For each, one that nothing which may be right has."""
        others = (self._labels[name] for name, verdict in self.flavors.items() if verdict is not False)
        taken = self.taken.union(*(labels.items() for labels in others))
        keys = [key for each in self._formats for key in each.all_keys]
        for name in (name for name, verdict in self.flavors.items() if verdict is False):
            pairs = [pair for pair in self._labels[name].items() if pair not in taken]
            # The name alone may be right, and the size or a slice wrong.
            telling = [(key, value) for key, value in pairs if key in keys and not self._may_be_wanted(value)]
            yield from (telling or pairs)[:1]

    def labels_of_lookalikes(self) -> Iterator[Pair]:
        """What sets apart the wrong nodes that a less exact label would let through."""
        for labels in (node.labels for node, verdict in self._nodes if verdict is False):
            for each in self._formats:
                text = each.read(labels) or ""
                if any(rules_out(name, text) for name in self._names) and not self.is_wanted(text):
                    keys = [key for key in each.variants if key in labels] or [each.key]
                    yield from {(key, labels[key]) for key in keys if not each.memory_key} - self.taken

    def _may_be_wanted(self, text: str) -> bool:
        return any(may_be(name, text) for name in self._names)

    def is_wanted(self, text: str) -> bool:
        return any(is_named(name, text) for name in self._names)
