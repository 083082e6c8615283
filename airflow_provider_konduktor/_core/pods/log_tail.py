"""Read the last lines of pods' logs."""

import asyncio
from collections.abc import Iterable
from typing import TypeVar

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import retrying
from airflow_provider_konduktor._core.kube.pod_logs import Cursor, LogSource, read_log
from airflow_provider_konduktor._core.manifests.conventions import FRAME
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.pods.result import FRAME_SEARCH_LINES, without_frames
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

P = TypeVar("P", bound=Pod)
LAST_LINES = 30
# A failure's cause is searched for further back, because the other workers and torchrun print after it.
SEARCHED_LINES = 1000
MAX_LINE_LENGTH = 1000
# These two limits keep the lines small enough to send in a trigger's event.
LINES_PER_RANK = 10
MAX_RANKS = 16


async def tail(
    client: Client, log: LogSource, count: int | None, retry_timeout: float = timings.log_tail_retry_timeout
) -> list[str]:
    """Return the last `count` lines of a log, or all lines for None. Raise ClusterError on failure."""

    async def read() -> list[str]:
        batches = read_log(client, log, Cursor(), tail=count)
        return [line async for batch in batches for line in batch.lines]

    return await retrying(retry_timeout)(read)


def truncate_lines(lines: Iterable[str]) -> list[str]:
    return [line[:MAX_LINE_LENGTH] for line in lines]


async def read_last_lines(client: Client, source: LogSource, count: int = LAST_LINES) -> list[str] | None:
    """Return the last lines of a log, ready for display, or None if they cannot be read quickly."""
    try:
        async with asyncio.timeout(2 * timings.log_tail_retry_timeout):
            lines = await tail(client, source, count)
            if len(lines) >= count and any(FRAME in line for line in lines):
                # The result's frames have pushed out the lines that a person wants, so read further back.
                lines = await tail(client, source, FRAME_SEARCH_LINES)
    except (ClusterError, TimeoutError):
        return None
    return truncate_lines(without_frames(lines)[-count:])


def lowest_ranks(ranks: Iterable[P]) -> list[P]:
    """Return the newest started pod of each rank, for only the lowest MAX_RANKS ranks."""
    newest = {rank.number: rank for rank in ranks if rank.phase != "Pending"}
    return [newest[number] for number in sorted(newest)[:MAX_RANKS]]


async def last_lines_by_rank(client: Client, ranks: list[P]) -> dict[str, list[str]]:
    """Return a few last lines of each rank that has any, under keys such as "rank 0"."""
    tails = await asyncio.gather(*(read_last_lines(client, rank.log_source()) for rank in ranks))
    pairs = zip(ranks, tails, strict=True)
    return {f"rank {rank.number}": lines[-LINES_PER_RANK:] for rank, lines in pairs if lines}
