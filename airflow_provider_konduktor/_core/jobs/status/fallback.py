"""Tell from a job's state whether it should go on to another entry of its task's resources."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.jobs.status.failure import FailedRank
from airflow_provider_konduktor._core.jobs.status.outcome import COMPLETED
from airflow_provider_konduktor._core.jobs.status.state import PENDING, RUNNING, SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.usage import waiting_since
from airflow_provider_konduktor._core.jobs.status.wait_reasons import wait_reasons
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.manifests.identity import HELD_ANNOTATION
from airflow_provider_konduktor._core.manifests.shared_storage import claims_deleted_with
from airflow_provider_konduktor._core.timings import timings


class Why(StrEnum):
    WAITED = auto()
    NEVER_STARTS = auto()
    OUT_OF_MEMORY = auto()


@dataclass(frozen=True)
class Need:
    """The reason to replace a JobSet with one that has another entry.

    Attributes:
        cause: Sentences for the task's log.
        entries: The job's entries, with what this has shown about the current one.
        due_at: When to act on it.
        attempt: The attempt that ran out of memory.
    """

    why: Why
    cause: str
    jobset_uid: str
    entries: Entries
    due_at: float = 0
    attempt: int = 0

    @property
    def candidates(self) -> list[int]:
        """Return the indexes of the entries that could meet the need, in the order to try them."""
        found, size = self.entries.alternatives(), self.entries.entry.memory_size
        if self.why is Why.OUT_OF_MEMORY:
            return [index for index in found if self.entries.all[index].memory_size > size]
        return found


def need_of(state: JobState) -> Need | None:
    """Return why the job should take another entry, now or at `due_at`."""
    planned = state.replacement or state.draining
    if (
        not (entries := state.entries)
        or state.is_gone
        or state.phase == COMPLETED
        or (planned and planned.entries)
    ):
        return None
    if HELD_ANNOTATION in state.jobset["metadata"]["annotations"]:
        return None
    if need := _for_memory(state, entries):
        return need
    # A new JobSet would lose what the job has written to the claims of this one.
    if state.is_over or (claims_deleted_with(state.jobset) and not _is_first_run(state)):
        return None
    need = _for_refusal(state, entries) or _for_wait(state, entries)
    return need if need and need.candidates else None


def may_go_on(state: JobState) -> bool:
    """Return whether a job that has failed, or that can never start, may still get another entry."""
    if state.is_over and not state.is_gone and state.draining and state.draining.entries:
        return True
    return bool((need := need_of(state)) and need.candidates and need.why is not Why.WAITED)


def lacks_nodes_since(state: JobState) -> float | None:
    """Return since when the job has waited for its nodes, over all the JobSets that it has had meanwhile."""
    if planned := state.replacement:
        return planned.noticed_at if planned.was_waiting else None
    if state.is_over or state.is_stopping or state.draining:
        return None
    if state.phase == SUSPENDED and not _is_queued(state):
        return None
    if has_its_nodes(state):
        is_idle_queue = state.items and not any(rank.node for rank in state.live_pods)
        return min((rank.created_at for rank in state.live_pods), default=None) if is_idle_queue else None
    if not _is_first_run(state):
        return waiting_since(state)
    last = state.predecessors and state.predecessors.replacement
    return last.noticed_at if last and last.was_waiting else state.created_at


def has_its_nodes(state: JobState) -> bool:
    """Return whether every rank of this run has got a node. A work queue needs only one."""
    placed = {rank.number for rank in state.ranks if rank.node}
    return state.phase == RUNNING or (
        state.phase == PENDING and len(placed) >= (1 if state.items else state.size)
    )


def leaves_cluster(state: JobState) -> bool:
    """Return whether the JobSet is to be replaced by one in another cluster."""
    then = state.replacement and state.replacement.entries
    return bool(then and state.entries and not state.entries.is_in_same_cluster(then.current))


def jobs_ahead(state: JobState) -> int | None:
    """Return how many jobs are ahead of this one, or None if it is not waiting in a queue."""
    workload = state.workload
    return state.queue_positions.ahead_of(workload) if workload and workload.is_waiting else None


def _is_queued(state: JobState) -> bool:
    """Return whether a suspended JobSet waits for Kueue. If not, a person has suspended it."""
    return state.workload.active if state.workload else bool(state.queue and state.workloads_known)


def _is_first_run(state: JobState) -> bool:
    if state.own_restarts:
        return False
    if state.workload:
        return not state.workload.may_have_run
    return state.suspend_changed_at < state.created_at + timings.kueue_reaction


def _for_memory(state: JobState, entries: Entries) -> Need | None:
    """Return a need if a rank ran out of memory, and that rules out an entry which was not ruled out yet."""
    after = replace(entries, out_of_memory=max(entries.out_of_memory or 0, entries.entry.memory_size))
    if after.usable() == entries.usable():
        return None
    # A pod that is evicted may run out of memory as it saves, and that is not why its attempt ended.
    killed = (
        FailedRank(rank, rank.main_container, rank.main_terminated)
        for rank in state.all_ranks
        if rank.was_oom_killed
    )
    if not (first := next((each.pod for each in killed if not each.disruption), None)):
        return None
    cause = f"Rank {first.number} on node {first.node} ran out of memory with {entries.entry}."
    return Need(Why.OUT_OF_MEMORY, cause, state.jobset_uid, after, attempt=first.attempt)


def _for_refusal(state: JobState, entries: Entries) -> Need | None:
    workload = state.workload if state.phase == SUSPENDED else None
    if state.replacement or entries.current in entries.refused:
        return None
    given_up = workload.deactivation_by_kueue if workload else {}
    if given_up and not given_up["reason"].endswith("MaximumExecutionTimeExceeded"):
        text = f"Kueue has given up on it ({given_up['reason']}): {given_up['message']}"
    elif workload and workload.can_never_fit:
        text = f"Kueue has not admitted it: {workload.refusal}"
    elif not (text := next((reason.message for reason in wait_reasons(state) if reason.permanent), "")):
        return None
    cause = f"The job can never start with {entries.entry}. {text.rstrip('.')}."
    return Need(
        Why.NEVER_STARTS,
        cause,
        state.jobset_uid,
        replace(entries, refused=(*entries.refused, entries.current)),
    )


def _for_wait(state: JobState, entries: Entries) -> Need | None:
    if (since := lacks_nodes_since(state)) is None:
        return None
    limit = f"fallback_seconds ({duration(entries.fallback_seconds)})"
    cause = f"The job has not got its nodes within {limit} with {entries.entry}."
    entries = replace(entries, waited=tuple(sorted({*entries.waited, entries.current})))
    return Need(
        Why.WAITED, cause, state.jobset_uid, entries, max(since, entries.since) + entries.fallback_seconds
    )
