"""Notice a running job that has stopped printing."""

import asyncio
import math

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.jobs.status.outcome import Failure
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import RUNNING, JobState
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.kube.pod_logs import last_stamp
from airflow_provider_konduktor._core.monitor.events import Note
from airflow_provider_konduktor._core.monitor.reminder import Reminder
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

ASKED_AT_ONCE = 16


class StallDetector:
    """The ranks are asked when they last wrote only once the streamed ones have been quiet for too long."""

    def __init__(self, client: Client, reminds: bool) -> None:
        self.wake_at = math.inf
        self._client = client
        self._reminder = Reminder(timings.first_silence_reminder if reminds else math.inf)
        self._heard_at = 0.0
        self._had_output: set[str] = set()
        self._ask_at = 0.0

    async def check(self, state: JobState, streamed_at: float, now: float) -> Note | Failure | None:
        self.wake_at = math.inf
        running = [rank for rank in state.ranks if rank.phase == RUNNING and not rank.main_terminated]
        if state.phase != RUNNING or state.is_stopping or not running:
            return None
        limit = state.stall_seconds or math.inf
        self._heard_at = max(self._heard_at, streamed_at, *(rank.active_at for rank in state.ranks))
        news: Note | Failure | None = None
        if self._is_due(limit, now) and await self._all_are_silent(running, limit, now):
            length = duration(now - self._heard_at)
            if now >= self._heard_at + limit:
                cause = f"no rank printed anything for {length} (job_config.stall_seconds is {limit})"
                return Failure("JobStalled", f"{state.ref.name} failed: {cause}.")
            news = Note(f"No rank has printed anything for {length}.", is_reminder=True)
            self._reminder.postpone(now)
        self.wake_at = max(min(self._reminder.at, self._heard_at + limit), self._ask_at)
        return news

    def _is_due(self, limit: float, now: float) -> bool:
        remind = self._reminder.is_due(self._heard_at, now)
        return now >= self._ask_at and (remind or now >= self._heard_at + limit)

    async def _all_are_silent(self, ranks: list[Rank], limit: float, now: float) -> bool:
        """A rank that cannot be heard is not known to be silent."""
        for first in range(0, len(ranks), ASKED_AT_ONCE):
            some = ranks[first : first + ASKED_AT_ONCE]
            if not all(await asyncio.gather(*(self._ask_one(rank, now) for rank in some))):
                self._ask_at = now + timings.silence_check_interval
            if not self._is_due(limit, now):
                return False
        return True

    async def _ask_one(self, rank: Rank, now: float) -> bool:
        try:
            async with asyncio.timeout(timings.silence_check_interval):
                stamp = await last_stamp(self._client, rank.log_source())
        except (ClusterError, TimeoutError):
            return False
        if stamp:
            self._heard_at = max(self._heard_at, parse_time(stamp))
            self._had_output.add(rank.uid)
        elif rank.uid in self._had_output:
            # Its log has been rotated, which only writing causes.
            self._heard_at = now
            self._had_output.remove(rank.uid)
        return True
