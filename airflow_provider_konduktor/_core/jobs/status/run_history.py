"""Record a job's earlier runs in an annotation of its JobSet, since their pods are deleted."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import RECORD_ANNOTATION

Span = tuple[float, float]


@dataclass(frozen=True)
class RunHistory:
    """The totals of a job's earlier runs, without any run that began and ended while no monitor watched.

    Attributes:
        run_seconds: For how long at least one rank had a node, up to the time `until`.
        disk_evictions: The attempts in which a rank was evicted for its use of the disk.
    """

    run_seconds: float = 0
    until: float = 0
    disk_evictions: tuple[int, ...] = ()

    @classmethod
    def of(cls, jobset: Object) -> "RunHistory":
        """Return the JobSet's stored history, or an empty one if the annotation is missing or invalid."""
        try:
            data = json.loads(jobset["metadata"]["annotations"][RECORD_ANNOTATION])
            evictions = tuple(map(int, data["disk_evictions"]))
            return cls(float(data["run_seconds"]), float(data["until"]), evictions)
        except (LookupError, ValueError, TypeError):
            return cls()

    def as_patch(self, uid: str | None) -> Object:
        """Return the patch that stores it. The uid makes the patch fail on another JobSet of that name."""
        return {"metadata": {"uid": uid, "annotations": self.as_annotation()}}

    def as_annotation(self) -> dict[str, str]:
        return {RECORD_ANNOTATION: json.dumps(asdict(self))}

    def run_time(self, spans: Iterable[Span], until: float) -> float:
        """Return the stored run time plus that of `spans` up to `until`, counting overlaps once."""
        total, counted_until = self.run_seconds, self.until
        for start, end in sorted(spans):
            total += max(min(end, until) - max(start, counted_until), 0)
            counted_until = max(counted_until, end)
        return total

    def extended(self, spans: Iterable[Span], until: float, ranks: list[Rank]) -> "RunHistory":
        """Return a copy that also counts `spans` up to `until`, and the disk evictions of `ranks`."""
        evicted = (rank for rank in ranks if rank.disk_eviction)
        evictions = {*self.disk_evictions, *(rank.attempt + rank.item_attempt for rank in evicted)}
        return RunHistory(self.run_time(spans, until), max(until, self.until), tuple(sorted(evictions)))


def spans_of(
    ranks: list[Rank], replacement: Replacement | None, suspend_changed_at: float
) -> dict[str, Span]:
    """Return when each of a JobSet's pods got its node and when it ended, by the pod's UID."""

    def end_time(rank: Rank) -> float:
        if rank.has_ended:
            return rank.active_at
        if replacement and rank.node in replacement.lost_nodes:
            return max(replacement.noticed_at, rank.active_at)
        if not rank.gone:
            return math.inf
        # The pod's end was not seen. The next restart or suspension is the best estimate of its time.
        restarts = (other.created_at for other in ranks if other.attempt > rank.attempt)
        later = (time for time in (*restarts, suspend_changed_at) if time > rank.active_at)
        return min(later, default=rank.active_at)

    return {rank.uid: (rank.placed_at, end_time(rank)) for rank in ranks if rank.placed_at}
