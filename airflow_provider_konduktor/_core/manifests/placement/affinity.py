"""A choice of nodes, and the affinity that holds a pod to it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.manifests.conventions import Object

# A node has one of the values of every key.
Term = dict[str, list[str]]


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
            for term in _simplified(self.terms) or [{}]
        ]
        for place, terms in enumerate(self.preferred):
            weight = 100 - place * 100 // len(self.preferred)
            affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).extend(
                {"weight": weight, "preference": {"matchExpressions": _in(term)}} for term in terms
            )

    def _expressions(self, term: Term) -> list[Object]:
        # Kueue drops the keys that a flavor lacks, and takes a term with none left to match. So each term
        # must rule out the wrong flavors by their own keys.
        others = {key: values for key, values in self.excluded.items() if key not in term}
        return _in(term) + _in(others, "NotIn")


def _in(term: Term, operator: str = "In") -> list[Object]:
    return [{"key": key, "operator": operator, "values": list(values)} for key, values in term.items()]


def term_of(pairs: Iterable[tuple[str, str]]) -> Term:
    values: defaultdict[str, set[str]] = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return {key: sorted(each) for key, each in values.items()}


def _simplified(terms: list[Term]) -> list[Term]:
    """One term for each key, where a term has no other."""
    single = term_of((key, value) for term in terms if len(term) == 1 for key in term for value in term[key])
    return [{key: values} for key, values in single.items()] + [term for term in terms if len(term) > 1]
