"""Select a job's pods by whether their nodes have been lost."""

from collections.abc import Container

from airflow_provider_konduktor._core.jobs.status.ranks import JOBSET_UID_LABEL, Rank
from airflow_provider_konduktor._core.jobs.status.state import PENDING, JobState
from airflow_provider_konduktor._core.manifests.shared_storage import claims_deleted_with, unfenced_storage
from airflow_provider_konduktor._core.pods.pod import Pod


def is_on_lost_node(state: JobState, pod: Pod) -> bool:
    """Return whether a pod of this JobSet or of the last is on a node that the job has lost."""
    is_current = pod.item["metadata"]["labels"].get(JOBSET_UID_LABEL) == state.jobset_uid
    last = state.predecessors.replacement if state.predecessors else None
    replacement = state.replacement if is_current else last
    return replacement is not None and pod.node in replacement.lost_nodes


def restarting_ranks(state: JobState) -> list[Rank]:
    """Return each rank's newest pod, and those of the attempt before if the JobSet has only just restarted.

    The JobSet restarts within a moment of a rebooted node's report, which is often before a monitor can act.
    """
    has_just_restarted = state.own_restarts and state.phase == PENDING and not state.items
    earlier = state.ranks_of(state.restarts - 1) if has_just_restarted else []
    return [*state.newest_by_rank.values(), *(rank for rank in earlier if not state.was_replaced(rank))]


def pods_lost_with(state: JobState, nodes: Container[str | None]) -> list[Rank]:
    """Return the pods that these nodes were running when they were lost."""
    attempts = {state.restarts, *(rank.attempt for rank in restarting_ranks(state))}
    rebooted = (rank for rank in state.all_ranks if rank.ended_with_node and rank.attempt in attempts)
    return [rank for rank in (*state.live_pods, *rebooted) if rank.node in nodes]


def lost_pods_to_wait_for(state: JobState) -> list[Rank]:
    """Return the pods on lost nodes that must be known to have ended before the job starts again."""
    if not (state.replacement and (unfenced_storage(state.jobset) or claims_deleted_with(state.jobset))):
        return []
    return [rank for rank in state.live_pods if rank.node in state.replacement.lost_nodes]
