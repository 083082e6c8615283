"""Compute a job's state from the objects that were last seen.

A JobSet's own status is too coarse: it does not say whether the ranks have started, or for how long they have
held nodes. `JobState` derives that from the pods. An attempt lasts until the JobSet restarts. A run lasts
until the JobSet restarts or is suspended, so one attempt can have several runs.
"""

import math
from collections.abc import Iterable
from functools import cached_property

from airflow_provider_konduktor._core.jobs.status import outcome
from airflow_provider_konduktor._core.jobs.status.items import Items
from airflow_provider_konduktor._core.jobs.status.kueue import QueuePositions, Workload
from airflow_provider_konduktor._core.jobs.status.ranks import (
    Rank,
    ReplicatedJob,
    expected_groups,
    groups_of,
    number_pods,
)
from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors, Replacement
from airflow_provider_konduktor._core.jobs.status.run_history import RunHistory, Span, spans_of
from airflow_provider_konduktor._core.jobs.status.work_queue import is_work_queue
from airflow_provider_konduktor._core.kube.error_redaction import redacted
from airflow_provider_konduktor._core.kube.objects import condition, is_terminating, parse_time
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.manifests.identity import STALL_ANNOTATION
from airflow_provider_konduktor._core.spec.fields import TIME_LIMIT_LABEL

PENDING, SUSPENDED, RUNNING, SUCCEEDED = "Pending", "Suspended", "Running", "Succeeded"


class JobState:
    """The state of one job at one moment.

    Args:
        pods: Each pod, and whether it is gone. A deleted pod may be the one that failed.
        gone: Whether the JobSet has been removed from the API server.
        workloads: The job's Kueue Workloads, or None if they are not watched or cannot be read.
        warnings: The Warning Events that may be about the job.
        queue_positions: The Workloads of every job in the namespace.

    Attributes:
        predecessors: What the JobSet carries over from those that it has replaced.
        replacement: The decision to replace this JobSet, once its pods are to stop.
        draining: The same, while a work queue's items are still left to finish.
        restarts: The number of the current attempt, counted over all the job's JobSets.
        own_restarts: How often this JobSet has restarted.
        suspend_changed_at: When the JobSet was last suspended or resumed, or 0.
        all_ranks: The pods of every attempt of this JobSet, oldest first.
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
        self.ref = outcome.JobRef.of(jobset)
        self.groups = groups_of(jobset)
        self.size = sum(group.pods_at_once for group in self.groups.values())
        self.jobset_uid: str = jobset["metadata"]["uid"]
        self.predecessors = earlier = Predecessors.of(jobset)
        planned = Replacement.of(jobset)
        self.replacement = planned if planned and not planned.waits_for else None
        self.draining = planned if planned and planned.waits_for else None
        self.own_restarts: int = jobset.get("status", {}).get("restarts", 0)
        self.first_attempt = earlier.replacement.next_attempt if earlier else 0
        # The controller may count the suspension before a replacement as a restart.
        self.restarts = (
            self.replacement.attempt if self.replacement else self.first_attempt + self.own_restarts
        )
        self.created_at = parse_time(jobset["metadata"]["creationTimestamp"])
        self.launched_at = earlier.launched_at if earlier else self.created_at
        self.queue: str | None = jobset["metadata"].get("labels", {}).get(QUEUE_LABEL)
        stamp = condition(jobset, SUSPENDED).get("lastTransitionTime")
        self.suspend_changed_at = parse_time(stamp) if stamp else 0
        self.all_ranks = list(number_pods(self.groups, pods, self.jobset_uid, earlier))
        self.is_gone = gone or is_terminating(jobset)
        self._job_counts = jobset.get("status", {}).get("replicatedJobsStatus", ())

    def redact(self, message: str) -> str:
        """Return a message of the cluster without the values of the task's variables."""
        return redacted(message, self.jobset)

    def ranks_of(self, attempt: int) -> list[Rank]:
        """Return the pods of an attempt.

        A resume keeps the attempt number, so the pods that a suspension deleted have to be left out.
        """
        ranks = (rank for rank in self.all_ranks if rank.attempt == attempt)
        return [rank for rank in ranks if not (rank.is_deleted and self._predates_suspension(rank))]

    def _predates_suspension(self, rank: Rank) -> bool:
        is_suspended = bool(self.jobset["spec"].get("suspend") and not self.end_condition)
        # The controller may record a resume a second after it has created the first pods.
        return is_suspended or rank.created_at < self.suspend_changed_at - 1

    def ended_by_suspension(self, attempt: int) -> bool:
        """Return whether the attempt ended only because the JobSet was suspended.

        The Job controller may see a pod exit before the pod is removed, and then fails the suspended Job.
        """
        remaining = self.ranks_of(attempt)
        total = sum(rank.attempt == attempt for rank in self.all_ranks)
        return len(remaining) < total and all(rank.phase == SUCCEEDED for rank in remaining)

    @cached_property
    def ranks(self) -> list[Rank]:
        """Return the pods of the current attempt."""
        return self.ranks_of(self.restarts)

    @cached_property
    def end_condition(self) -> Object:
        """Return the JobSet's Completed or Failed condition if one of them is true, or else {}.

        The failure of a JobSet that is being replaced does not end the job, and nor does a success that came
        despite an OOM kill.
        """
        if self.replacement and self.replacement.is_out_of_memory:
            return {}
        kinds = (outcome.COMPLETED,) if self.replacement else (outcome.COMPLETED, outcome.FAILED)
        conditions = (condition(self.jobset, kind) for kind in kinds)
        return next((entry for entry in conditions if entry.get("status") == "True"), {})

    @cached_property
    def entries(self) -> Entries | None:
        """Return the entries of the task's resources, if it has a choice of them."""
        return Entries.of(self.jobset)

    @property
    def has_ended(self) -> bool:
        """Return whether the controller has finished with this JobSet, whether or not the job goes on."""
        return bool(self.jobset.get("status", {}).get("terminalState"))

    def terminal_message(self, attempt: int) -> str:
        """Return the JobSet's message about its end if it ended in that attempt, or else an empty string."""
        return str(self.end_condition.get("message", "")) if attempt == self.restarts else ""

    @property
    def failed_by_policy(self) -> bool:
        """Return whether a FailJobSet rule of the failure policy ended the JobSet."""
        return self.end_condition.get("reason") == "FailJobSetFailurePolicyAction"

    @cached_property
    def phase(self) -> str:
        """Return Pending, Suspended, Running, Completed, Failed or Deleted."""
        if self.end_condition:
            has_failed = self._has_false_success() or (self.items and self.items.failed_numbers)
            return outcome.FAILED if has_failed else str(self.end_condition["type"])
        if self.replacement:  # The job outlives this JobSet's deletion.
            return SUSPENDED
        if self.is_gone:
            return outcome.DELETED
        if self.jobset["spec"].get("suspend"):
            return SUSPENDED
        return RUNNING if self._has_started() else PENDING

    def _has_false_success(self) -> bool:
        """Return whether a pod that Kubernetes counts as a success was cut short."""
        targets = self.jobset["spec"].get("successPolicy", {}).get("targetReplicatedJobs") or self.groups
        return any(
            rank.succeeded_despite_oom_kill or (rank.succeeded_despite_disruption and rank.group in targets)
            for rank in self.ranks
            if not self.was_replaced(rank)
        )

    def _has_started(self) -> bool:
        if self._is_resuming():
            return False
        started = {rank.number for rank in self.ranks if rank.phase != PENDING}
        if started and len(started) >= self.expected_size:
            return True
        # A finished pod is garbage-collected with its node, so two other signs count too: a Job with more
        # completions than parallelism has reached a later index, or the JobSet counts its Jobs as ready.
        if len(self.groups) == 1 and not self.items and any(rank.number >= self.size for rank in self.ranks):
            return True
        ready = sum(counts.get("ready", 0) + counts.get("succeeded", 0) for counts in self._job_counts)
        all_ready = ready >= sum(group.replicas for group in self._expected_groups)
        return all_ready and bool(started) and not self.has_pending_pod

    def _is_resuming(self) -> bool:
        """Return whether the JobSet was just resumed, and none of the pods created since has started."""
        resumed_at = self.suspend_changed_at
        new = [rank for rank in self.ranks if not self._predates_suspension(rank)]
        all_pending = all(rank.phase == PENDING and rank.created_at < resumed_at + 60 for rank in new)
        return bool(resumed_at and new and all_pending)

    @cached_property
    def _expected_groups(self) -> list[ReplicatedJob]:
        return expected_groups(self.groups, self._job_counts, {rank.group for rank in self.ranks})

    @property
    def expected_size(self) -> int:
        """Return how many pods the job should have at its current stage."""
        return sum(group.pods_at_once for group in self._expected_groups)

    @cached_property
    def job_names(self) -> list[str]:
        """Return the names of the Jobs that the JobSet creates."""
        groups = self.groups.items()
        return [f"{self.ref.name}-{job}-{index}" for job, group in groups for index in range(group.replicas)]

    @property
    def has_stages(self) -> bool:
        """Return whether any replicated job starts only after another."""
        return any(group.depends_on for group in self.groups.values())

    @property
    def has_pending_pod(self) -> bool:
        return any(rank.phase == PENDING for rank in self.ranks)

    @property
    def is_over(self) -> bool:
        return self.phase in outcome.FINAL_STATES

    @cached_property
    def is_stopping(self) -> bool:
        """Return whether the attempt has lost a rank, so that the JobSet is about to restart or fail."""
        pods = () if self.items else self.newest_by_rank.values()
        return any(pod.phase == "Failed" or (pod.is_deleted and pod.phase != SUCCEEDED) for pod in pods)

    @cached_property
    def live_pods(self) -> list[Rank]:
        """Return the pods of any attempt that exist and have not ended."""
        return [rank for rank in self.all_ranks if not (rank.has_ended or rank.gone)]

    @cached_property
    def newest_by_rank(self) -> dict[int, Rank]:
        return {rank.number: rank for rank in self.ranks}

    @cached_property
    def items(self) -> Items | None:
        """Return the state of a work queue's items, or None for any other job."""
        earlier = self.predecessors.queue if self.predecessors else None
        gets_more_memory = bool(self.replacement and self.replacement.is_out_of_memory)
        return (
            Items(self.jobset, self.all_ranks, earlier, gets_more_memory)
            if is_work_queue(self.jobset)
            else None
        )

    @property
    def failed_items(self) -> list[Rank]:
        return self.items.failed if self.items else []

    @property
    def peer_silent_since(self) -> float | None:
        return min(filter(None, (rank.peer_silent_since for rank in self.ranks)), default=None)

    def was_replaced(self, rank: Rank) -> bool:
        """Return whether the pod's Job replaced it within one attempt, as a Job with a backoffLimit does."""
        return self._newest[rank.attempt, rank.number] is not rank

    @cached_property
    def _newest(self) -> dict[tuple[int, int], Rank]:
        return {(rank.attempt, rank.number): rank for rank in self.all_ranks}

    @cached_property
    def terminating_ranks(self) -> list[Rank]:
        """Return the pods that are being deleted, with the most overdue first."""
        terminating = (rank for rank in self.all_ranks if rank.is_deleted and not rank.gone)
        return sorted(terminating, key=lambda rank: rank.deletion_deadline)

    @property
    def succeeded_before_suspension(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.phase == SUCCEEDED and self._predates_suspension(rank)]

    @property
    def scheduled_at(self) -> float | None:
        """Return when the first rank of the current run got a node."""
        current = (rank for rank in self.ranks if not (rank.has_ended and self._predates_suspension(rank)))
        times = (rank.placed_at for rank in current if rank.placed_at)
        return None if self.phase == SUSPENDED else min(times, default=None)

    @property
    def time_limit(self) -> int | None:
        return _parse_int(self.jobset["metadata"].get("labels", {}).get(TIME_LIMIT_LABEL))

    @property
    def stall_seconds(self) -> int | None:
        return _parse_int(self.jobset["metadata"].get("annotations", {}).get(STALL_ANNOTATION))

    @cached_property
    def run_history(self) -> RunHistory:
        """Return the history stored on the JobSet, extended with the earlier runs whose pods were seen."""
        current = set() if self.replacement else {rank.uid for rank in self.ranks}
        ends = (end for uid, (_, end) in self.spans.items() if uid not in current and end < math.inf)
        return RunHistory.of(self.jobset).extended(self.spans.values(), max(ends, default=0), self.all_ranks)

    @cached_property
    def spans(self) -> dict[str, Span]:
        return spans_of(self.all_ranks, self.replacement, self.suspend_changed_at)


def _parse_int(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
