"""This module turns a choice of nodes into a pod's nodeSelector and node affinity."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.manifests.conventions import Object

# A node matches a term if, for every key, its label has one of the values.
Term = dict[str, list[str]]


@dataclass
class Placement:
    """A Placement says which nodes a pod may run on.

    Attributes:
        resource: The accelerator's resource name, such as nvidia.com/gpu, if the choice is for one.
        terms: If there are any, a node must match at least one.
        excluded: A node must have none of these labels.
    """

    resource: str = ""
    selector: dict[str, str] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    excluded: Term = field(default_factory=dict)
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

    def _expressions(self, term: Term) -> list[Object]:
        # Kueue ignores the keys that a flavor lacks, and a term with no keys left matches that flavor. So
        # every term must also exclude the wrong flavors, by keys that they do have.
        others = {key: values for key, values in self.excluded.items() if key not in term}
        return _requirements(term) + _requirements(others, "NotIn")


def required_terms(pod: Object) -> list[Object]:
    affinity = pod.get("affinity", {}).get("nodeAffinity", {})
    return list(
        affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", ())
    )


def allows(pod: Object, labels: Mapping[str, str], only_its_keys: bool = False) -> bool:
    """Return whether the pod's nodeSelector and required node affinity allow a node with these labels.

    With `only_its_keys`, a requirement on any other key is ignored, as Kueue does for a flavor's labels.
    """

    def holds(requirement: Object) -> bool:
        value, values = labels.get(requirement["key"]), requirement.get("values", ())
        results = {"In": value in values, "NotIn": value not in values}
        results |= {"Exists": value is not None, "DoesNotExist": value is None}
        return (only_its_keys and value is None) or results.get(requirement["operator"], True)

    selector = _requirements({key: [value] for key, value in pod.get("nodeSelector", {}).items()})
    terms = (term.get("matchExpressions", []) for term in required_terms(pod) or [{}])
    return any(all(map(holds, selector + term)) for term in terms)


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
