"""Stop a deferred task's job or rollout from the triggerer, when and only when that task is done with it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._airflow.clear_poller import wait_until_cleared
from airflow_provider_konduktor._airflow.supervisor import ask, logs_written
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.reporting import log_last_lines
from airflow_provider_konduktor.exceptions import KonduktorError

if TYPE_CHECKING:
    from airflow_provider_konduktor.triggers.base import FollowingTrigger

# The event loop keeps only weak references to its tasks.
_running: set[asyncio.Task[None]] = set()


class Stopper:
    def __init__(self, trigger: FollowingTrigger) -> None:
        self.cleared = False
        self._trigger = trigger
        self._stops: list[asyncio.Task[None]] = []

    async def stop(self, reason: str) -> dict[str, list[str]]:
        """Returns the last lines of the ranks that were not streamed."""
        trigger = self._trigger
        try:
            return await trigger._stop(reason)
        except KonduktorError as error:
            trigger.log.error("%s %s %s", trigger.name, trigger._if_not_stopped, error)
            return {}
        finally:
            trigger._logged_at = time.monotonic()

    async def when_cleared(self) -> None:
        while (ti := self._trigger.task_instance) and not self.cleared:
            await wait_until_cleared(ti)
            if await self._wait_is_open():
                self.cleared = True
                await asyncio.shield(self._apart(self._stop_and_tell(task_state.CLEARED)))

    async def part(self) -> None:
        """Airflow cancels a trigger that it has taken away again each second, and ends its log after this."""
        give_up_at = time.monotonic() + timings.trigger_cleanup_timeout
        parting = self._apart(self._finish(list(self._stops)))
        while not parting.done() and (left := give_up_at - time.monotonic()) > 0:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([parting], timeout=left)

    def _apart(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """It goes on after the trigger has been cancelled, as it must in an outage."""
        _running.add(task := asyncio.create_task(work))
        task.add_done_callback(_running.discard)
        self._stops.append(task)
        return task

    async def _finish(self, stops: list[asyncio.Task[None]]) -> None:
        limit = getattr(self._trigger, "timeout_after", None)
        if not (limit and limit < datetime.now(UTC)):
            await self._stop_if_ended()
        elif await self._wait_is_open():
            # Now, since the task may wait long for a worker.
            await self._stop_and_tell(task_state.TIMED_OUT)
        await asyncio.gather(*stops)
        await logs_written()

    async def _stop_if_ended(self) -> None:
        """Airflow also takes a trigger away from a triggerer that stalled and lost it to another."""
        trigger = self._trigger
        if not (ti := trigger.task_instance):
            return
        question = task_state.question(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
        try:
            state = task_state.state_in(await ask(question))
        except Exception as error:
            trigger.log.error(
                "%s may still run: Airflow did not tell the task's state. %s", trigger.name, error
            )
            return
        if state in task_state.ENDED:
            await self._stop_and_tell(task_state.in_words(state))
        # A retry passes through these states too, but only after another triggerer has ended the wait.
        elif state in (None, "scheduled", "queued") and await self._wait_is_open():
            await self._stop_and_tell(task_state.CLEARED)
        else:
            trigger.log.info(
                "%s is left as it is, since the task is %s.", trigger.name, state or "to run again"
            )

    async def _wait_is_open(self) -> bool:
        return await self._trigger._bookmark(self._trigger.task_instance).wait_is_open()

    async def _stop_and_tell(self, reason: str) -> None:
        log_last_lines(self._trigger.log, await self.stop(reason))
