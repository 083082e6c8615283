"""Save how far a trigger has printed its job's log, so that another triggerer can go on from there.

The position is an XCom, since a trigger can write to no other store. It is marked inexact before the first
line after a quiet period, saved regularly while lines arrive, and marked exact when they stop. So a quiet job
costs no writes, and a successor knows whether lines can repeat.

The XCom also names its holder, and so works as a lease: a triggerer that has not written it for a while reads
it before it prints, and stops if another triggerer has taken over.

All of this is best effort. If the XCom cannot be used, lines may repeat, and nothing else changes.
"""

import asyncio
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from airflow_provider_konduktor._airflow import supervisor
from airflow_provider_konduktor._airflow.trigger_xcom import TriggerXCom
from airflow_provider_konduktor._core.jobs.status.outcome import Outcome
from airflow_provider_konduktor._core.monitor.events import Event, LogPosition, Note, Output
from airflow_provider_konduktor._core.timings import timings

XCOM_KEY = "konduktor.bookmark"
REPEAT_NOTICE = "The last triggerer was lost, so up to 10 s of the lines that it printed may repeat here."
HELD_UP_NOTICE = "This triggerer was held up. If another has taken over, lines may repeat around here."


class LeaseLost(Exception):
    """Another triggerer has taken over."""


class SavedPosition:
    """The log position of one trigger, and the XCom in which it is saved.

    A saved position is `exact` if no line was printed after it. If `ti` is None, nothing is saved.
    """

    def __init__(self, ti: Any, job: str, log: Any) -> None:
        self.position = LogPosition()
        self.outcome: Outcome | None = None
        self._ti = ti
        self._log = log
        self._wait_id = f"{ti.id if ti else ''}/{job}"
        self._holder = uuid.uuid4().hex
        self._stored: dict[str, Any] = {}
        self._exact = True
        self._printed_at = self._saved_at = self._confirmed_at = -math.inf
        self._has_warned = False
        self._lock = asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None

    def save_on_worker(self, position: LogPosition) -> None:
        """Store the position from which the first trigger starts, with no holder."""
        with suppress(Exception):  # The trigger saves a position too, and warns if it cannot.
            value = self._value(position.to_json(), exact=True) | {"holder": None}
            TriggerXCom(self._ti, XCOM_KEY).set_on_worker(value)

    async def claim(self, saved_by_worker: bool = False) -> None:
        """Take over the lease and the position from whichever triggerer followed the job last.

        If the XCom has a holder, or is missing although a worker saved it, then Airflow may have taken this
        trigger away from us, even while our request was queued. So we pause to let Airflow cancel us, and
        read again until the holder stays the same.
        """
        found = None
        previous_holder: object = None
        while True:
            await supervisor.wait_until_idle()
            latest = await self._read()
            found = latest or found
            # True stands for whoever has deleted the XCom.
            holder = latest["holder"] if latest else saved_by_worker and bool(self._ti)
            if not holder or holder == previous_holder:
                break
            previous_holder = holder
            await asyncio.sleep(timings.reassignment_pause)
        if found:
            self.position = LogPosition.from_json(found)
            self.outcome = found.get("verdict") and Outcome.from_json(found["verdict"])
            if not found["exact"]:
                self._log.info("%s", REPEAT_NOTICE)
        await self._write(self.position.to_json(), exact=True)

    async def before_showing(self, event: Event) -> None:
        """Wait until `event` may be printed.

        This raises `LeaseLost` if this triggerer has stalled, and would print what its successor has printed.
        """
        has_lines = isinstance(event, Output) and bool(event.lines)
        if not self._ti or not (has_lines or isinstance(event, Note)):
            return
        # Reminders repeat anyway, so they skip the lease check. A thousand that are due then cost no request.
        needs_lease = not (isinstance(event, Note) and event.is_reminder)
        async with self._lock:
            is_save_due = time.monotonic() - self._saved_at > timings.position_save_interval
            if has_lines and (self._exact or is_save_due):
                await self._save(exact=False, when_idle=True)
            elif needs_lease and self._lease_is_over:
                await supervisor.wait_until_idle()
                await self._confirm_lease()
            async with supervisor.room_for_logs():
                if needs_lease:
                    await self._confirm_lease()  # The lease may have expired during the wait for room.

    def shown(self, event: Event) -> None:
        """Advance the position past an event that has been printed, and schedule a save."""
        self.position.advance(event)
        self._printed_at = time.monotonic()
        # The process can stall between the lease check and the printing, and no check can rule that out.
        printed = isinstance(event, Output) and event.lines
        if self._ti and printed and self._printed_at - self._confirmed_at > timings.stall_notice_after:
            self._log.info("%s", HELD_UP_NOTICE)
        if self._is_behind and (self._saver is None or self._saver.done()):
            self._saver = asyncio.create_task(self._save_once_quiet())

    async def close(self, save: bool) -> None:
        if self._saver:
            self._saver.cancel()
        if save and self._is_behind:
            await self._save(exact=True)

    async def save_outcome(self, outcome: Outcome) -> None:
        """Save the outcome for which the job is about to be stopped.

        Otherwise a successor would find only that the job was deleted.
        """
        self.outcome = outcome
        if self._ti:
            await self._save(exact=True)

    @property
    def _is_behind(self) -> bool:
        return bool(self._ti) and not (self._exact and self._stored == self.position.to_json())

    @property
    def _lease_is_over(self) -> bool:
        return time.monotonic() - self._confirmed_at > timings.position_lease

    async def _save_once_quiet(self) -> None:
        with suppress(LeaseLost):
            while self._is_behind:
                await asyncio.sleep(self._printed_at + timings.position_save_interval - time.monotonic())
                async with self._lock:
                    if time.monotonic() >= self._printed_at + timings.position_save_interval:
                        await self._save(exact=True, when_idle=True)

    async def _save(self, exact: bool, when_idle: bool = False) -> None:
        """Save the position, once the lines before it have reached the log file."""
        position = self.position.to_json()
        if self._stored != position:
            await supervisor.logs_written()
        if when_idle:
            await supervisor.wait_until_idle()
        await self._confirm_lease()
        await self._write(position, exact)

    async def _confirm_lease(self) -> None:
        """Renew the lease if it has expired, or raise `LeaseLost` if another triggerer holds it."""
        if self._lease_is_over:
            found = await self._read()
            if found is None:
                # A worker may have resumed the task and deleted it. If so, Airflow is about to cancel us.
                await asyncio.sleep(timings.reassignment_pause)
            elif found["holder"] not in (self._holder, None):
                raise LeaseLost
            self._confirmed_at = time.monotonic()

    async def _read(self) -> dict[str, Any] | None:
        value = await self._send(TriggerXCom.get)
        # Ignore a value from an earlier try, or from an earlier wait in this try.
        return value if isinstance(value, dict) and value.get("of") == self._wait_id else None

    async def _write(self, position: dict[str, Any], exact: bool) -> None:
        began = time.monotonic()
        self._exact = False  # Until the answer comes, what is stored is not known.
        await self._send(lambda xcom: xcom.set(self._value(position, exact)))
        self._stored, self._exact = position, exact
        self._confirmed_at, self._saved_at = began, time.monotonic()

    def _value(self, position: dict[str, Any], exact: bool) -> dict[str, Any]:
        outcome = self.outcome and self.outcome.to_json()
        return position | {"of": self._wait_id, "holder": self._holder, "exact": exact, "verdict": outcome}

    async def _send(self, request: Callable[[TriggerXCom], Awaitable[Any]]) -> Any:
        if not (ti := self._ti):
            return None
        try:
            asked_at = time.monotonic()
            answer = await request(TriggerXCom(ti, XCOM_KEY))
            if time.monotonic() - asked_at > timings.position_lease:
                # The answer may be from before a stall, or our write may have replaced a successor's.
                await asyncio.sleep(timings.reassignment_pause)
            return answer
        except Exception as error:  # Repeated lines are better than a failed task.
            if not self._has_warned:
                self._log.warning("Cannot save the log position, so a restart may repeat lines. %s", error)
            self._has_warned = True
            return None
