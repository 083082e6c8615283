"""Decide in the triggerer whether a deferred task's job or rollout must be stopped.

`worker.stop_policy` decides the same on a worker. Here the cases are:

- The task has ended, because a person marked it or deleted its run: stop.
- The deferral has timed out, and the wait is open: stop now, since the task may wait long for a worker.
- The task was cleared, or is scheduled again, and the wait is open: stop.
- Anything else, such as a trigger that went to another triggerer: leave the job running.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._airflow.clear_poller import wait_until_cleared
from airflow_provider_konduktor._airflow.supervisor import logs_written
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.triggerer.wait_marker import WaitMarker

# The event loop keeps only weak references to its tasks.
_detached: set[asyncio.Future[None]] = set()


class StopHandler:
    """This class calls `stop` with a reason when the task `ti` has abandoned the job or rollout `name`.

    Attributes:
        was_cleared: Whether it has acted on a Clear.
    """

    def __init__(
        self, name: str, ti: Any, wait: WaitMarker, stop: Callable[[str], Awaitable[None]], log: Logger
    ) -> None:
        self.was_cleared = False
        self._name = name
        self._ti = ti
        self._wait = wait
        self._stop = stop
        self._log = log
        self._stops: list[asyncio.Future[None]] = []

    async def stop_when_cleared(self) -> None:
        """Wait for a Clear, and then stop the job.

        Airflow itself cancels the trigger only when it schedules the task again.
        """
        await self._retry_forever(self._wait.open_if_missing)
        while not self.was_cleared:
            await wait_until_cleared(self._ti)
            self.was_cleared = await self._retry_forever(self._wait.is_open)
        await asyncio.shield(self._spawn_detached(self._stop(task_state.CLEARED)))

    async def on_cancelled(self, timed_out: bool) -> None:
        """Act on a trigger that Airflow has taken away, and wait until the task's log shows what was done.

        Airflow cancels the trigger again each second, and closes its log when this returns.
        """
        give_up_at = time.monotonic() + timings.trigger_cleanup_timeout
        work = self._spawn_detached(self._finish(timed_out, list(self._stops)))
        while not work.done() and time.monotonic() < give_up_at:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work], timeout=give_up_at - time.monotonic())

    async def _retry_forever(self, request: Callable[[], Awaitable[Any]]) -> Any:
        while True:
            try:
                return await request()
            except Exception as error:
                self._log.warning("Airflow did not say whether the task still waits. Retrying. %s", error)
                await asyncio.sleep(timings.clear_poll_interval)

    def _spawn_detached(self, work: Awaitable[None]) -> asyncio.Future[None]:
        """Start work that goes on after the trigger has been cancelled, as a stop must during an outage."""
        task = asyncio.ensure_future(work)
        _detached.add(task)
        task.add_done_callback(_detached.discard)
        self._stops.append(task)
        return task

    async def _finish(self, timed_out: bool, earlier_stops: list[asyncio.Future[None]]) -> None:
        try:
            reason = await self._reason_to_stop(timed_out)
        except Exception as error:
            self._log.error("%s may still run: Airflow did not tell the task's state. %s", self._name, error)
        else:
            if reason:
                await self._stop(reason)
        await asyncio.gather(*earlier_stops)
        await logs_written()

    async def _reason_to_stop(self, timed_out: bool) -> str | None:
        if timed_out:
            return task_state.TIMED_OUT if await self._wait.is_open() else None
        state = await task_state.read_state_in_trigger(self._ti)
        if state in task_state.ENDED:
            return task_state.describe_end(state)
        # A retry passes through these states too, but only after the wait has been closed.
        if state in (None, "scheduled", "queued") and await self._wait.is_open():
            return task_state.CLEARED
        self._log.info("%s is left as it is, since the task is %s.", self._name, state or "to run again")
        return None
