"""A job's state, as a pure function of the objects last seen."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from airflow_provider_konduktor._core.jobs.status.kueue import QueuePositions, Workload
from airflow_provider_konduktor._core.jobs.status.outcome import (
    COMPLETED,
    DELETED,
    FAILED,
    JobRef,
    JobSummary,
)
from airflow_provider_konduktor._core.jobs.status.ranks import (
    Rank,
    ReplicatedJob,
    belongs,
    groups_of,
    number_pods,
)
from airflow_provider_konduktor._core.jobs.status.run_history import RunHistory, Span
from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object, gpus_of
from airflow_provider_konduktor._core.manifests.identity import OUTPUT_ANNOTATION, STALL_ANNOTATION
from airflow_provider_konduktor._core.spec.fields import TIME_LIMIT_LABEL

PENDING, SUSPENDED, RUNNING = "Pending", "Suspended", "Running"
SUCCEEDED = "Succeeded"


class JobState:
    """Each of `pods` comes with whether it has gone: a deleted pod may still be the one that failed.

    `workloads` is None where they are not watched or cannot be read. `warnings` are Events.
    `queue_positions` has the Workloads of every job in the namespace.
    """

    def __init__(
        self,
        jobset: Object,
        pods: Iterable[tuple[Object, bool]],
        gone: bool = False,
        workloads: Iterable[Object] | None = None,
        warnings: Iterable[Object] = (),
        queue_positions: QueuePositions | None = None,
    ) -> None:
        self.workload = Workload.latest(workloads or ())
        self.workloads_known = workloads is not None
        self.queue_positions = queue_positions or QueuePositions()
        self.warnings = list(warnings)
        self.jobset = jobset
        self.ref = JobRef.of(jobset)
        self.groups = groups_of(jobset)
        self.size = sum(group.pods_at_once for group in self.groups.values())
        self.restarts: int = jobset.get("status", {}).get("restarts", 0)
        self.created_at = parse_time(jobset["metadata"]["creationTimestamp"])
        self.queue: str | None = jobset["metadata"].get("labels", {}).get(QUEUE_LABEL)
        stamp = condition(jobset, "Suspended").get("lastTransitionTime")
        # When it was last suspended or resumed.
        self.suspend_changed_at = parse_time(stamp) if stamp else 0
        self._gone = gone or "deletionTimestamp" in jobset["metadata"]
        own = (entry for entry in pods if belongs(entry[0], self.ref.uid))
        self.all_ranks = list(number_pods(self.groups, own))

    def ranks_of(self, attempt: int) -> list[Rank]:
        """A resume keeps the attempt number, so the pods that a suspension ended are left out."""
        ranks = (rank for rank in self.all_ranks if rank.attempt == attempt)
        return [rank for rank in ranks if not (rank.leaving and self._is_from_before_a_suspension(rank))]

    def _is_from_before_a_suspension(self, rank: Rank) -> bool:
        # The controller dates a resume when the first pods may already have been made.
        return (
            bool(self.jobset["spec"].get("suspend") and not self.ending)
            or rank.created_at < self.suspend_changed_at - 1
        )

    def ended_by_suspension(self, attempt: int) -> bool:
        """The Job controller may see a pod's exit before the pod goes, and then fails the suspended Job."""
        others, seen = self.ranks_of(attempt), sum(rank.attempt == attempt for rank in self.all_ranks)
        return len(others) < seen and all(rank.phase == SUCCEEDED for rank in others)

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
            return FAILED if self._hides_a_failure() else str(self.ending["type"])
        if self._gone:
            return DELETED
        if self.jobset["spec"].get("suspend"):
            return SUSPENDED
        return RUNNING if self._has_started() else PENDING

    def _hides_a_failure(self) -> bool:
        """Return whether a pod that Kubernetes counts as a success was cut short."""
        targets = self.jobset["spec"].get("successPolicy", {}).get("targetReplicatedJobs") or self.groups
        return any(
            rank.succeeded_despite_oom_kill or (rank.succeeded_despite_disruption and rank.group in targets)
            for rank in self.ranks
            if not self.was_replaced(rank)
        )

    def _has_started(self) -> bool:
        if self._is_resuming:
            return False
        started = {rank.number for rank in self.ranks if rank.phase != PENDING}
        if started and len(started) >= self.expected_size:
            return True
        # A finished pod is collected with its node, so other signs count too: a queue of pods that has
        # moved on, or the JobSet's own count of Jobs whose pods are all ready or done.
        if len(self.groups) == 1 and any(rank.number >= self.size for rank in self.ranks):
            return True
        counts = self.jobset.get("status", {}).get("replicatedJobsStatus", ())
        ready = sum(entry.get("ready", 0) + entry.get("succeeded", 0) for entry in counts)
        all_ready = ready >= sum(group.replicas for group in self._expected_groups)
        return all_ready and bool(started) and not self.has_pending_pod

    @cached_property
    def _expected_groups(self) -> list[ReplicatedJob]:
        """All but those that still wait for one that they depend on."""
        counts = {
            each["name"]: each for each in self.jobset.get("status", {}).get("replicatedJobsStatus", ())
        }
        begun = {rank.group for rank in self.ranks}

        def has_reached(name: str, status: str) -> bool:
            keys = ("succeeded",) if status == "Complete" else ("ready", "succeeded", "failed")
            return bool(sum(counts.get(name, {}).get(key, 0) for key in keys) >= self.groups[name].replicas)

        return [
            group
            for name, group in self.groups.items()
            if name in begun or all(has_reached(*each) for each in group.depends_on.items())
        ]

    @property
    def expected_size(self) -> int:
        """How many pods it should have by now."""
        return sum(group.pods_at_once for group in self._expected_groups)

    @cached_property
    def job_names(self) -> list[str]:
        """Return the names of the Jobs that the JobSet creates."""
        groups = self.groups.items()
        return [f"{self.ref.name}-{job}-{index}" for job, group in groups for index in range(group.replicas)]

    @property
    def has_stages(self) -> bool:
        return any(group.depends_on for group in self.groups.values())

    @property
    def _is_resuming(self) -> bool:
        """None of the pods that a resume made has started, however far a queue of pods had got before."""
        since = [rank for rank in self.ranks if not self._is_from_before_a_suspension(rank)]
        waiting = all(
            rank.phase == PENDING and rank.created_at < self.suspend_changed_at + 60 for rank in since
        )
        return bool(self.suspend_changed_at and since and waiting)

    @property
    def has_pending_pod(self) -> bool:
        return any(rank.phase == PENDING for rank in self.ranks)

    @property
    def is_over(self) -> bool:
        return self.phase in (COMPLETED, FAILED, DELETED)

    @cached_property
    def is_stopping(self) -> bool:
        """The attempt has lost a rank, and the JobSet has yet to restart or fail."""
        newest = {rank.number: rank for rank in self.ranks}.values()
        return any(rank.phase == FAILED or (rank.leaving and rank.phase != SUCCEEDED) for rank in newest)

    def was_replaced(self, rank: Rank) -> bool:
        """By its own Job, as one with a backoffLimit does, and with no restart of the JobSet."""
        return self._newest[rank.attempt, rank.number] is not rank

    @cached_property
    def _newest(self) -> dict[tuple[int, int], Rank]:
        return {(rank.attempt, rank.number): rank for rank in self.all_ranks}

    @cached_property
    def terminating_ranks(self) -> list[Rank]:
        """The pods that are being deleted, with the most overdue first."""
        leaving = (rank for rank in self.all_ranks if rank.leaving and not rank.gone)
        return sorted(leaving, key=lambda rank: rank.deletion_deadline)

    @property
    def done_before_resuming(self) -> list[Rank]:
        done = (rank for rank in self.ranks if rank.phase == SUCCEEDED)
        return [rank for rank in done if self._is_from_before_a_suspension(rank)]

    @property
    def placed_at(self) -> float | None:
        """When the first rank of the present run got a node."""
        earlier = {
            rank.uid for rank in self.ranks if rank.has_ended and self._is_from_before_a_suspension(rank)
        }
        times = (rank.placed_at for rank in self.ranks if rank.uid not in earlier)
        return None if self.phase == SUSPENDED else min(filter(None, times), default=None)

    @property
    def waiting_since(self) -> float | None:
        """When the present run began to wait for a node, if the cluster says."""
        has_run = self.restarts or self._spans or self.run_history.until
        if self.workload and not (has_run or self.workload.may_have_run):
            return self.workload.created_at
        began = self.created_at
        if self.restarts and self.phase != SUSPENDED:
            # JobSet dates a restart only from 0.12, and then only the first of several in a row.
            began = min((rank.created_at for rank in self.ranks), default=0)
        # The controller dates a suspension or a resume a moment after it is asked for.
        if (self.phase == SUSPENDED) != (condition(self.jobset, SUSPENDED).get("status") == "True"):
            return None if self.suspend_changed_at or self.all_ranks else began
        return max(began, self.suspend_changed_at) if began else None

    @property
    def time_limit(self) -> int | None:
        return _number(self.jobset["metadata"].get("labels", {}).get(TIME_LIMIT_LABEL))

    @property
    def stall_seconds(self) -> int | None:
        return _number(self.jobset["metadata"].get("annotations", {}).get(STALL_ANNOTATION))

    @cached_property
    def run_history(self) -> RunHistory:
        """The JobSet's own, brought up to date with the earlier runs whose pods were seen."""
        present = {rank.uid for rank in self.ranks}
        ends = (end for uid, (_, end) in self._spans.items() if uid not in present and end < math.inf)
        return RunHistory.of(self.jobset).extended(
            list(self._spans.values()), max(ends, default=0), self.all_ranks
        )

    @cached_property
    def _spans(self) -> dict[str, Span]:
        """By pod, from when it got a node until it ended."""
        return {rank.uid: (rank.placed_at, self._left_at(rank)) for rank in self.all_ranks if rank.placed_at}

    def _left_at(self, rank: Rank) -> float:
        if rank.has_ended:
            return rank.active_at
        if not rank.gone:
            return math.inf
        # It went unseen, so the next thing that is known to have happened must do.
        later = (other.created_at for other in self.all_ranks if other.attempt > rank.attempt)
        return min(
            (time for time in (*later, self.suspend_changed_at) if time > rank.active_at),
            default=rank.active_at,
        )

    def run_time(self, now: float) -> float:
        """For how long some rank has had a node, over all runs."""
        spans = list(self._spans.values())
        if self.ending and self.placed_at:
            spans.append((self.placed_at, now))
        return RunHistory.of(self.jobset).run_time(spans, now)

    def summary(self, now: float) -> JobSummary:
        ended = parse_time(self.ending["lastTransitionTime"]) if self.ending else now
        ref, age = self.ref, max(round(ended - self.created_at), 0)
        job = JobSummary(
            ref.name,
            ref.namespace,
            ref.uid,
            self.phase,
            self.size,
            self.restarts,
            output_uri=self.jobset["metadata"].get("annotations", {}).get(OUTPUT_ANNOTATION),
        )
        if not (self._spans or self.run_history.until):
            # A job that has ended did run, though no pod is left to say when.
            return job if self.ending else replace(job, queued_seconds=age)
        ran = round(self.run_time(ended))
        return replace(job, queued_seconds=max(age - ran, 0), run_seconds=ran, gpu_seconds=ran * self.gpus)

    @property
    def gpus(self) -> int:
        return sum(group.pods_at_once * gpus_of(group.pod_spec) for group in self.groups.values())


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
