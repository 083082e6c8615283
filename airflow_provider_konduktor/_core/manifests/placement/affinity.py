"""This module turns a choice of nodes into a pod's nodeSelector and node affinity."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.manifests.conventions import Object

# A node matches a term if, for every key, its label has one of the values.
Term = dict[str, list[str]]


@dataclass
class Placement:
    """A Placement says which nodes a pod may run on.

    Attributes:
        resource: The accelerator's resource name, such as nvidia.com/gpu.
        terms: If there are any, a node must match at least one.
        excluded: A node must have none of these labels.
        preferred: The terms of each accelerator that the task accepts except the last, best first.
    """

    resource: str
    selector: dict[str, str] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    excluded: Term = field(default_factory=dict)
    preferred: list[list[Term]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def apply(self, pod: Object) -> None:
        """Add the placement to a pod's spec, and keep the node constraints that it already has."""
        if self.selector:
            pod["nodeSelector"] = pod.get("nodeSelector", {}) | self.selector
        if not (self.terms or self.excluded):
            return
        affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        required["nodeSelectorTerms"] = [
            own | {"matchExpressions": own.get("matchExpressions", []) + self._expressions(term)}
            for own in required.get("nodeSelectorTerms") or [{}]
            for term in _simplified(self.terms) or [{}]
        ]
        for position, terms in enumerate(self.preferred):
            weight = 100 - position * 100 // len(self.preferred)
            affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).extend(
                {"weight": weight, "preference": {"matchExpressions": _requirements(term)}} for term in terms
            )

    def _expressions(self, term: Term) -> list[Object]:
        # Kueue ignores the keys that a flavor lacks, and a term with no keys left matches that flavor. So
        # every term must also exclude the wrong flavors, by keys that they do have.
        others = {key: values for key, values in self.excluded.items() if key not in term}
        return _requirements(term) + _requirements(others, "NotIn")


def _requirements(term: Term, operator: str = "In") -> list[Object]:
    return [{"key": key, "operator": operator, "values": list(values)} for key, values in term.items()]


def term_of(pairs: Iterable[tuple[str, str]]) -> Term:
    """Group label pairs by key, into one term."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return {key: sorted(each) for key, each in values.items()}


def _simplified(terms: list[Term]) -> list[Term]:
    """Merge the single-key terms that have the same key."""
    single = term_of((key, value) for term in terms if len(term) == 1 for key in term for value in term[key])
    return [{key: values} for key, values in single.items()] + [term for term in terms if len(term) > 1]
