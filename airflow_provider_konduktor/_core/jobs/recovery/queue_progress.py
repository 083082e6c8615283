"""Work out which items of a work queue the next JobSet has to run."""

from collections.abc import Mapping
from typing import Any

from airflow_provider_konduktor._core.jobs.status.failure import failed_ranks, first_failed_item
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import SUCCEEDED, JobState
from airflow_provider_konduktor._core.jobs.status.usage import num_nodes
from airflow_provider_konduktor._core.jobs.status.work_queue import (
    Item,
    QueueProgress,
    format_items,
    parse_indexes,
    parse_items,
)
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ignore_status


async def read_completed_indexes(client: Client, state: JobState) -> set[int]:
    """Return the indexes that the queue's Job has completed, or none if the Role may not read Jobs.

    Finished pods are deleted with their nodes, so a monitor that started later has not seen them all.
    """
    with ignore_status(403):
        if job := await client.find("Job", state.ref.namespace, state.job_names[0]):
            return set(parse_indexes(job["status"].get("completedIndexes", "")))
    return set()


def queue_progress(
    state: JobState, completed: set[int], last_lines: Mapping[str, list[str]], has_result: bool, result: Any
) -> QueueProgress:
    """Return what is left. An item is finished if its pod was seen to succeed, or its index is `completed`.

    Item 0 is finished only if its pod's result could be read.
    """
    assert state.items
    earlier, pods = state.items.earlier, state.items.newest
    if earlier:
        items = parse_items(earlier.items)
    else:
        items = tuple(map(Item, range(next(iter(state.groups.values())).pods_per_job)))
    ended = {rank.number for rank in state.failed_items}
    succeeded = (rank for rank in pods.values() if rank.phase == SUCCEEDED)
    ended |= {rank.number for rank in succeeded if rank.number or (has_result and rank.report)}
    ended |= {items[index].number for index in completed} - {0}
    ended -= {rank.number for rank in pods.values() if state.items.is_excused(rank)}
    left = [
        _item_after_pod(state, pods[item.number]) if item.number in pods else item
        for item in items
        if item.number not in ended
    ]
    failure = first_failed_item(state, failed_ranks(state, state.restarts), last_lines)
    attempts = {item.number: item.attempts for item in items}
    attempts |= {number: rank.item_attempt for number, rank in pods.items()}
    restarts = sum(attempts[number] for number in ended) + (earlier.restarts if earlier else 0)
    return QueueProgress(
        format_items(left), num_nodes(state), restarts, state.items.failed_numbers, failure, result
    )


def _item_after_pod(state: JobState, rank: Rank) -> Item:
    """Return the item's counts after this pod. A pod that was stopped before it began its item adds none."""
    assert state.replacement
    assert state.items
    has_begun = bool(rank.main_terminated) and not (rank.report and rank.report.step == "start")
    attempts = rank.item_attempt + (has_begun or rank.node in state.replacement.lost_nodes)
    return Item(rank.number, attempts, state.items.failures_after(rank))
