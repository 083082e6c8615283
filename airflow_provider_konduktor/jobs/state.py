"""A job's state, as a pure function of the objects last seen."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from airflow_provider_konduktor.jobs.outcome import COMPLETED, DELETED, FAILED, JobRef, JobSummary
from airflow_provider_konduktor.jobs.ranks import Rank, belongs, condition, groups_of, number_pods, seconds
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.spec.accelerators import AMD, NVIDIA

PENDING, SUSPENDED, RUNNING = "Pending", "Suspended", "Running"


class JobState:
    """Each of `pods` comes with whether it has gone: a deleted pod may still be the one that failed."""

    def __init__(self, jobset: Object, pods: Iterable[tuple[Object, bool]], gone: bool = False) -> None:
        self.jobset = jobset
        self.ref = JobRef.of(jobset)
        self.groups = groups_of(jobset)
        self.size = sum(group.pods_at_once for group in self.groups.values())
        self.restarts: int = jobset.get("status", {}).get("restarts", 0)
        self.created_at = seconds(jobset["metadata"]["creationTimestamp"])
        self._gone = gone or "deletionTimestamp" in jobset["metadata"]
        own = (entry for entry in pods if belongs(entry[0], self.ref.uid))
        self.all_ranks = list(number_pods(self.groups, own))

    def ranks_of(self, attempt: int) -> list[Rank]:
        """A resume keeps the attempt number, so the pods that a suspension ended are left out."""
        switched = self._changed_at("Suspended")
        return [
            rank
            for rank in self.all_ranks
            if rank.attempt == attempt and not (rank.leaving and rank.created_at < switched)
        ]

    @cached_property
    def ranks(self) -> list[Rank]:
        return self.ranks_of(self.restarts)

    @cached_property
    def ending(self) -> Object:
        """The JobSet's own verdict, or {}."""
        conditions = (condition(self.jobset, kind) for kind in (COMPLETED, FAILED))
        return next((entry for entry in conditions if entry.get("status") == "True"), {})

    @cached_property
    def phase(self) -> str:
        if self.ending:
            return str(self.ending["type"])
        if self._gone:
            return DELETED
        if self.jobset["spec"].get("suspend"):
            return SUSPENDED
        return RUNNING if self._has_started() else PENDING

    def _has_started(self) -> bool:
        started = {rank.number for rank in self.ranks if rank.phase != PENDING}
        if started and len(started) >= self.size:
            return True
        # A finished pod is collected with its node, so other signs count too: a queue of pods that has
        # moved on, or the JobSet's own count of Jobs whose pods are all ready or done.
        if len(self.groups) == 1 and any(rank.number >= self.size for rank in self.ranks):
            return True
        counts = self.jobset.get("status", {}).get("replicatedJobsStatus", ())
        ready = sum(entry.get("ready", 0) + entry.get("succeeded", 0) for entry in counts)
        all_ready = ready >= sum(group.replicas for group in self.groups.values())
        return all_ready and bool(started) and not self.has_pending_pod

    @property
    def has_pending_pod(self) -> bool:
        return any(rank.phase == PENDING for rank in self.ranks)

    @property
    def is_over(self) -> bool:
        return self.phase in (COMPLETED, FAILED, DELETED)

    @property
    def is_coming_down(self) -> bool:
        """The attempt has lost a rank, and the JobSet has yet to restart or fail."""
        return any(rank.phase == FAILED or rank.leaving for rank in self.ranks)

    @property
    def placed_at(self) -> float | None:
        """When this attempt's first rank got a node."""
        return None if self.phase == SUSPENDED else _first_placed(self.ranks)

    @property
    def waiting_since(self) -> float | None:
        """When this attempt began to wait for a node, if the cluster says."""
        began = self.created_at
        if self.restarts and self.phase != SUSPENDED:
            # JobSet dates a restart only from 0.12, and then only the first of several in a row.
            began = min((rank.created_at for rank in self.ranks), default=0)
        return max(began, self._changed_at("Suspended")) if began else None

    def summary(self, now: float) -> JobSummary:
        ended = seconds(self.ending["lastTransitionTime"]) if self.ending else now
        ref = self.ref
        job = JobSummary(ref.name, ref.namespace, ref.uid, self.phase, self.size, self.restarts)
        if (began := _first_placed(self.all_ranks)) is None:
            # A job that has ended did run, though no pod is left to say when.
            return job if self.ending else replace(job, queued_seconds=max(round(now - self.created_at), 0))
        queued, ran = max(round(began - self.created_at), 0), max(round(ended - began), 0)
        return replace(job, queued_seconds=queued, run_seconds=ran, gpu_seconds=ran * self._gpus())

    def _gpus(self) -> int:
        return sum(
            group.pods_at_once * int(container.get("resources", {}).get("limits", {}).get(resource, 0))
            for group in self.groups.values()
            for container in group.pod_spec.get("containers", ())
            for resource in (NVIDIA, AMD)
        )

    def _changed_at(self, kind: str) -> float:
        stamp = condition(self.jobset, kind).get("lastTransitionTime")
        return seconds(stamp) if stamp else 0


def _first_placed(ranks: list[Rank]) -> float | None:
    return min((placed for rank in ranks if (placed := rank.placed_at) is not None), default=None)
