"""The loop that follows a job or a rollout. Operators, sensors, triggers, the hook and the CLI all run it.

It works like a Kubernetes controller. Watches and timers wake it, and it then calls `reconcile`, which reads
the current state and decides what to log and whether the wait is over. The caller gets an async stream of
events, so the same code runs on a worker and in the triggerer.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Generic, TypeVar

from airflow_provider_konduktor._core.monitor.events import Event
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.monitor.reporter import Reporter
from airflow_provider_konduktor._core.monitor.watch_set import WatchSet

OutcomeT = TypeVar("OutcomeT")
AT_ONCE = 0.0


class Monitor(ABC, Generic[OutcomeT]):
    """Follows one object until `reconcile` sets `outcome`, or until `seconds` have passed.

    Attributes:
        wake_at: When to reconcile again if nothing changes. `AT_ONCE` also keeps the loop past `seconds`.
    """

    def __init__(
        self, watches: WatchSet, streams: LogStreams, reporter: Reporter, seconds: float | None
    ) -> None:
        self.outcome: OutcomeT | None = None
        self.wake_at = math.inf
        self.timeout_at = math.inf if seconds is None else time.time() + seconds
        self.cluster = watches.cluster
        self.streams = streams
        self.first_seen = FirstSeen()
        self._watches = watches
        self._reporter = reporter

    @abstractmethod
    async def reconcile(self) -> None:
        """Read the current state, report what is new, and set `outcome` or `wake_at`."""

    async def complete(self, outcome: OutcomeT) -> OutcomeT:
        """Return the outcome to yield, now that every log line has been yielded."""
        return outcome

    def wake_by(self, *times: float) -> None:
        """Reconcile again no later than the earliest of these Unix times."""
        self.wake_at = min(self.wake_at, *times)

    async def events(self) -> AsyncGenerator[Event | OutcomeT, None]:
        """Yield notes and log lines as they come. The last event is the outcome, unless time ran out."""
        watches, streams = self._watches, self.streams
        try:
            with watches:
                while not streams.is_finished:
                    watches.wake.clear()
                    for output in streams.take():
                        yield output
                    is_due = watches.changed or streams.has_news or time.time() >= self.wake_at
                    if is_due and not streams.closing:
                        await self._step()
                    for note in self._reporter.take():
                        yield note
                    if not streams.is_finished:
                        await watches.sleep(math.inf if streams.closing else self.wake_at)
            if self.outcome:
                yield await self.complete(self.outcome)
        finally:
            await streams.cancel()

    async def _step(self) -> None:
        watches = self._watches
        watches.changed = self.streams.has_news = False
        self.wake_at = self.timeout_at
        self._reporter.report_outage(watches.outage)
        if watches.is_synced:
            await self.reconcile()
        if self.outcome:
            self.streams.close()
        elif not (watches.is_synced or watches.outage):
            self.wake_at = math.inf  # Even with seconds=0, the first answer of each watch is waited for.
        elif time.time() >= self.timeout_at and self.wake_at != AT_ONCE:
            self.streams.close()
