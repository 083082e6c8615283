"""Keep a JobSet's pods off named nodes through their node affinity, which needs no right to change nodes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from airflow_provider_konduktor._core.conversions import from_annotation
from airflow_provider_konduktor._core.manifests.conventions import Object, pod_specs
from airflow_provider_konduktor._core.manifests.identity import AVOIDED_ANNOTATION

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True)
class AvoidedNodes:
    """The nodes that a JobSet avoids.

    Attributes:
        lost: Nodes that do not answer, and that Kubernetes had not yet tainted for it.
        bad: Nodes that have made the job fail.
        last_resort: Bad nodes without which the job does not fit. They are used only if no other has room.
    """

    lost: tuple[str, ...] = ()
    bad: tuple[str, ...] = ()
    last_resort: tuple[str, ...] = ()

    @classmethod
    def of(cls, jobset: Object) -> "AvoidedNodes":
        return from_annotation(cls, jobset, AVOIDED_ANNOTATION) or cls()

    def apply(self, jobset: Object) -> None:
        """Change the manifest so that it avoids these nodes, in place of those that it avoided before."""
        before = self.of(jobset)
        if before == self:
            return
        for pod in pod_specs(jobset):
            affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
            ours = _not_in((*before.lost, *before.bad))
            terms = []
            for term in affinity.pop(REQUIRED, {}).get("nodeSelectorTerms") or [{}]:
                own = [field for field in term.get("matchFields", ()) if field not in ours]
                term |= {"matchFields": own + _not_in((*self.lost, *self.bad))}
                if any(term.values()):  # An empty term would match no node.
                    terms.append(term)
            if terms:
                affinity[REQUIRED] = {"nodeSelectorTerms": terms}
            others = [each for each in affinity.get(PREFERRED, ()) if each != _preference(before.last_resort)]
            affinity[PREFERRED] = others + ([_preference(self.last_resort)] if self.last_resort else [])
        jobset["metadata"]["annotations"][AVOIDED_ANNOTATION] = json.dumps(asdict(self))


def _not_in(nodes: Sequence[str]) -> list[Object]:
    # A pod knows only its node's name, which may differ from the hostname label. A field takes one value.
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]


def _preference(nodes: Sequence[str]) -> Object:
    return {"weight": 100, "preference": {"matchFields": _not_in(nodes)}}
