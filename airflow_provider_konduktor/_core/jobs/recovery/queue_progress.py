"""Work out which items of a work queue the next JobSet has to run."""

from collections.abc import Mapping
from typing import Any

from airflow_provider_konduktor._core.jobs.status.failure import failed_ranks, first_failed_item
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import SUCCEEDED, JobState
from airflow_provider_konduktor._core.jobs.status.usage import num_nodes
from airflow_provider_konduktor._core.jobs.status.work_queue import QueueProgress, format_items, parse_items


def queue_progress(
    state: JobState, last_lines: Mapping[str, list[str]], has_result: bool, result: Any
) -> QueueProgress:
    """Return what is left. An item counts as finished only if its pod was seen to succeed.

    Without `has_result`, item 0 is not finished, since its result could not be read.
    """
    assert state.items
    earlier, pods = state.items.earlier, state.items.newest
    failed = {rank.number for rank in state.failed_items}
    ended = failed | {
        number for number, rank in pods.items() if rank.phase == SUCCEEDED and (number or has_result)
    }
    if earlier:
        items = parse_items(earlier.items)
    else:
        items = tuple((number, 0) for number in range(next(iter(state.groups.values())).pods_per_job))
    left = [
        (number, _next_attempt(state, pods[number]) if number in pods else attempt)
        for number, attempt in items
        if number not in ended
    ]
    failure = first_failed_item(state, failed_ranks(state, state.restarts), last_lines)
    restarts = sum(pods[number].item_attempt for number in ended) + (earlier.restarts if earlier else 0)
    return QueueProgress(
        format_items(left), num_nodes(state), restarts, state.items.failed_numbers, failure, result
    )


def _next_attempt(state: JobState, rank: Rank) -> int:
    """Return the item's next attempt. A pod that was stopped before it began its item does not count."""
    assert state.replacement
    has_begun = bool(rank.main_terminated) and not (rank.report and rank.report.step == "start")
    return rank.item_attempt + (has_begun or rank.node in state.replacement.lost_nodes)
