"""The ends of ranks' logs."""

import asyncio
from collections.abc import Iterable

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import retrying
from airflow_provider_konduktor._core.kube.pod_logs import Cursor, LogSource, read_log
from airflow_provider_konduktor._core.manifests.conventions import FRAME
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.pods.result import FRAME_SEARCH_LINES, without_frames
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

LAST_LINES = 30
# torchrun's own account of a failure is longer than that, and the cause comes before it.
SEARCHED_LINES = 200
LINE_LENGTH = 1000
# These travel in a trigger's event.
LINES_OF_EACH = 10
MAX_RANKS = 16


async def tail(
    client: Client,
    source: LogSource,
    count: int | None,
    retry_timeout: float = timings.log_tail_retry_timeout,
) -> list[str]:
    """The last lines of a log, or all of them. Raises ClusterError if they cannot be had."""

    async def once() -> list[str]:
        return [
            line async for batch in read_log(client, source, Cursor(), tail=count) for line in batch.lines
        ]

    return await retrying(retry_timeout)(once)


def shortened(lines: Iterable[str]) -> list[str]:
    return [line[:LINE_LENGTH] for line in lines]


async def last_lines_of(client: Client, source: LogSource, count: int = LAST_LINES) -> list[str] | None:
    """Ready to show, or None if they cannot be had soon."""
    try:
        async with asyncio.timeout(2 * timings.log_tail_retry_timeout):
            lines = await tail(client, source, count)
            if len(lines) >= count and any(FRAME in line for line in lines):
                lines = await tail(client, source, FRAME_SEARCH_LINES)
    except (ClusterError, TimeoutError):
        return None
    return shortened(without_frames(lines)[-count:])


def lowest(ranks: Iterable[Pod]) -> list[Pod]:
    """The newest pod of each rank that has run, for no more ranks than a person would read."""
    newest = {rank.number: rank for rank in ranks if rank.phase != "Pending"}
    return [newest[number] for number in sorted(newest)[:MAX_RANKS]]


async def last_lines_by_rank(client: Client, ranks: list[Pod]) -> dict[str, list[str]]:
    found = await asyncio.gather(*(last_lines_of(client, rank.log_source()) for rank in ranks))
    pairs = zip(ranks, found, strict=True)
    return {f"rank {rank.number}": lines[-LINES_OF_EACH:] for rank, lines in pairs if lines}
