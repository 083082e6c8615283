"""What a job's earlier runs leave behind. Their pods go, so it is kept in an annotation of the JobSet."""

import json
from dataclasses import asdict, dataclass

from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import RECORD_ANNOTATION

Span = tuple[float, float]


@dataclass(frozen=True)
class RunHistory:
    """A run that began and ended while nobody followed the job is not in it.

    Attributes:
        run_seconds: For how long some rank had a node, up to the time `until`.
        disk_evictions: The attempts in which a rank was evicted for its use of the disk.
    """

    run_seconds: float = 0
    until: float = 0
    disk_evictions: tuple[int, ...] = ()

    @classmethod
    def of(cls, jobset: Object) -> "RunHistory":
        try:
            kept = json.loads(jobset["metadata"]["annotations"][RECORD_ANNOTATION])
            return cls(
                float(kept["run_seconds"]), float(kept["until"]), tuple(map(int, kept["disk_evictions"]))
            )
        except (LookupError, ValueError, TypeError):
            return cls()

    def as_patch(self, uid: str | None) -> Object:
        """The API server refuses it for any other JobSet of that name, since a uid cannot change."""
        return {"metadata": {"uid": uid, "annotations": {RECORD_ANNOTATION: json.dumps(asdict(self))}}}

    def run_time(self, spans: list[Span], until: float) -> float:
        """In all, up to `until`. Spans that overlap count once."""
        total, reached = self.run_seconds, self.until
        for start, end in sorted(spans):
            total += max(min(end, until) - max(start, reached), 0)
            reached = max(reached, end)
        return total

    def extended(self, spans: list[Span], until: float, ranks: list[Rank]) -> "RunHistory":
        evictions = {*self.disk_evictions, *(rank.attempt for rank in ranks if rank.disk_eviction)}
        return RunHistory(self.run_time(spans, until), max(until, self.until), tuple(sorted(evictions)))
