"""Detect a running job whose ranks have all stopped printing."""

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

CONCURRENT_POLLS = 16


class StallDetector:
    """Tracks when any rank last printed a line.

    Usually only some ranks are streamed. Once those have been silent for too long, the detector polls the
    log of every rank for its last timestamp.

    Attributes:
        wake_at: When `check` should next be called.
    """

    def __init__(self, client: Client, reminds: bool) -> None:
        self.wake_at = math.inf
        self._client = client
        self._reminder = Reminder(timings.first_silence_reminder if reminds else math.inf)
        self._last_output_at = 0.0
        self._pods_with_output: set[str] = set()
        self._retry_at = 0.0

    async def check(self, state: JobState, streamed_at: float, now: float) -> Note | Failure | None:
        """Return a failure once the silence has lasted `stall_seconds`, or else a reminder if one is due."""
        self.wake_at = math.inf
        running = [rank for rank in state.ranks if rank.phase == RUNNING and not rank.main_terminated]
        if state.phase != RUNNING or state.is_stopping or not running:
            return None
        limit = state.stall_seconds or math.inf
        self._last_output_at = max(self._last_output_at, streamed_at, *(pod.active_at for pod in state.ranks))
        note = None
        if self._is_due(limit, now) and await self._all_are_silent(running, limit, now):
            length = duration(now - self._last_output_at)
            if now >= self._last_output_at + limit:
                cause = f"no rank printed anything for {length} (job_config.stall_seconds is {limit})"
                return Failure("JobStalled", f"{state.ref.name} failed: {cause}.")
            note = Note(f"No rank has printed anything for {length}.", is_reminder=True)
            self._reminder.postpone(now)
        self.wake_at = max(min(self._reminder.at, self._last_output_at + limit), self._retry_at)
        return note

    def _is_due(self, limit: float, now: float) -> bool:
        remind = self._reminder.is_due(self._last_output_at, now)
        return now >= self._retry_at and (remind or now >= self._last_output_at + limit)

    async def _all_are_silent(self, ranks: list[Rank], limit: float, now: float) -> bool:
        """Poll the ranks until one shows recent output. A log that cannot be read is not proof of silence."""
        for start in range(0, len(ranks), CONCURRENT_POLLS):
            await asyncio.gather(*(self._poll(rank, now) for rank in ranks[start : start + CONCURRENT_POLLS]))
            if not self._is_due(limit, now):
                return False
        return True

    async def _poll(self, rank: Rank, now: float) -> None:
        """Read when the rank last printed. If that fails, postpone the whole check."""
        try:
            async with asyncio.timeout(timings.silence_check_interval):
                stamp = await last_stamp(self._client, rank.log_source())
        except (ClusterError, TimeoutError):
            self._retry_at = now + timings.silence_check_interval
            return
        if stamp:
            self._last_output_at = max(self._last_output_at, parse_time(stamp))
            self._pods_with_output.add(rank.uid)
        elif rank.uid in self._pods_with_output:
            # A log that has become empty was rotated, and only new output causes a rotation.
            self._last_output_at = now
            self._pods_with_output.remove(rank.uid)
