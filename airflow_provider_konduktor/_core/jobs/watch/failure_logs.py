"""Read the logs of the ranks that fail, before a restart deletes their pods."""

import asyncio
from collections.abc import Callable

from airflow_provider_konduktor._core.jobs.status.failure import failed_ranks
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.pods import log_tail
from airflow_provider_konduktor._core.pods.tracebacks import find_cause

MAX_FAILED_ITEMS_READ = 20


class FailureLogs:
    """Keeps the end of each failed rank's log.

    Attributes:
        last_lines: The lines, by the pod's UID.
        announced: The ranks that a log line has announced as failed, in that order. Their pods may still be
            running, to upload their files or because they are held.
    """

    def __init__(self, client: Client, streams: LogStreams, note: Callable[[str], None]) -> None:
        self.last_lines: dict[str, list[str]] = {}
        self.announced: list[Rank] = []
        self._client = client
        self._streams = streams
        self._note = note
        self._read_after_end: set[str] = set()

    async def update(self, state: JobState, attempts: set[int]) -> None:
        self.announced = [
            rank
            for pod, number in self._streams.failure_notices
            if isinstance(pod, Rank) and pod.attempt == state.restarts
            if (rank := state.newest_by_rank.get(number)) and not state.items
        ][: log_tail.MAX_RANKS]
        await self._read_unknown(self.announced)
        # Each item of a work queue fails by itself, and any of them may show a GPU fault.
        count = MAX_FAILED_ITEMS_READ if state.items else 1
        for attempt in attempts:
            for failed in failed_ranks(state, attempt)[:count]:
                uid = failed.pod.uid
                # The last attempt's pod is not deleted, so a read that failed is tried once more at the end.
                is_due = uid not in self._read_after_end or (state.is_over and not self.last_lines[uid])
                if failed.pod.ended_with_node or not (failed.has_ended and is_due):
                    continue
                self._read_after_end.add(uid)
                if not await self._read(failed.pod, failed.container) and failed.terminated:
                    self._note(f"The last lines of rank {failed.pod.number} could not be read.")
                if (cause := find_cause(self.last_lines[uid])) and cause.blames_peer and not state.items:
                    await self._read_unknown(log_tail.lowest_ranks(state.ranks_of(attempt)))

    async def _read_unknown(self, ranks: list[Rank]) -> None:
        unknown = {rank.uid: rank for rank in ranks if rank.uid not in self.last_lines}
        await asyncio.gather(*(self._read(rank, rank.main_container) for rank in unknown.values()))

    async def _read(self, rank: Rank, container: str) -> bool:
        """Store the end of a container's log, and return whether any of it could be read."""
        source = rank.log_source(container)
        lines = await log_tail.read_last_lines(self._client, source, log_tail.SEARCHED_LINES)
        known = self.last_lines.get(rank.uid) or self._streams.last_lines(rank, container)
        self.last_lines[rank.uid] = lines or known
        return lines is not None or bool(known)
