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
    """A stored place is `exact` if no line was printed after it. With no `ti`, nothing is stored."""

    def __init__(self, ti: Any, job: str, log: Any) -> None:
        self.position = LogPosition()
        self.verdict: Outcome | None = None
        self._ti = ti
        self._log = log
        self._of = f"{ti.id if ti else ''}/{job}"
        self._holder = uuid.uuid4().hex
        self._stored: dict[str, Any] = {}
        self._exact = True
        self._shown_at = self._saved_at = self._confirmed_at = -math.inf
        self._has_warned = False
        self._lock = asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None

    def save_on_worker(self, position: LogPosition) -> None:
        """Store the position from which the first trigger starts, with no holder."""
        with suppress(Exception):  # The trigger stores one itself, or says why it cannot.
            value = self._value(position.to_json(), exact=True) | {"holder": None}
            TriggerXCom(self._ti, XCOM_KEY).set_on_worker(value)

    async def claim(self, opened: bool = False) -> None:
        """Take over from whichever triggerer followed the job last. `opened`: a worker opened the wait."""
        found = None
        settled: object = None
        while True:
            await supervisor.wait_until_idle()
            latest = await self._read()
            found = latest or found
            # Held or gone, it may show that this triggerer has lost the trigger, even while it was in line.
            doubt = latest["holder"] if latest else opened and bool(self._ti)
            if not doubt or doubt == settled:
                break
            settled = doubt
            await asyncio.sleep(timings.reassignment_pause)
        if found:
            self.position = LogPosition.from_json(found)
            self.verdict = found.get("verdict") and Outcome.from_json(found["verdict"])
            if not found["exact"]:
                self._log.info("%s", REPEAT_NOTICE)
        await self._write(self.position.to_json(), exact=True)

    async def before_showing(self, event: Event) -> None:
        """Raises Displaced in a triggerer that stalled, and would now print what another has."""
        has_lines = isinstance(event, Output) and bool(event.lines)
        if not self._ti or not (has_lines or isinstance(event, Note)):
            return
        # A reminder is said again and again in any case, so a thousand that are due ask nothing.
        guarded = not (isinstance(event, Note) and event.is_reminder)
        async with self._lock:
            if has_lines and (
                self._exact or time.monotonic() - self._saved_at > timings.position_save_interval
            ):
                await self._save(exact=False, in_line=True)
            elif guarded and self._lease_is_over:
                await supervisor.wait_until_idle()
                await self._confirm()
            async with supervisor.room_for_logs():
                if guarded:
                    await self._confirm()  # Again, if that was a long wait.

    def shown(self, event: Event) -> None:
        self.position.advance(event)
        self._shown_at = time.monotonic()
        # No check can rule out a stall between itself and the printing.
        printed = isinstance(event, Output) and event.lines
        if self._ti and printed and self._shown_at - self._confirmed_at > timings.stall_notice_after:
            self._log.info("%s", HELD_UP_NOTICE)
        if self._is_behind and (self._saver is None or self._saver.done()):
            self._saver = asyncio.create_task(self._save_once_quiet())

    async def close(self, save: bool) -> None:
        if self._saver:
            self._saver.cancel()
        if save and self._is_behind:
            await self._save(exact=True)

    async def keep_verdict(self, outcome: Outcome) -> None:
        """Before the job is stopped for it, or a successor would find only that the job was deleted."""
        self.verdict = outcome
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
                await asyncio.sleep(self._shown_at + timings.position_save_interval - time.monotonic())
                async with self._lock:
                    if time.monotonic() >= self._shown_at + timings.position_save_interval:
                        await self._save(exact=True, in_line=True)

    async def _save(self, exact: bool, in_line: bool = False) -> None:
        """A stored place must never be ahead of the log's file."""
        if self._stored != (place := self.position.to_json()):
            await supervisor.logs_written()
        if in_line:
            await supervisor.wait_until_idle()
        await self._confirm()
        await self._write(place, exact)

    async def _confirm(self) -> None:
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
        # An earlier try's, or that of an earlier wait in this try, is no use.
        return value if isinstance(value, dict) and value.get("of") == self._of else None

    async def _write(self, place: dict[str, Any], exact: bool) -> None:
        began = time.monotonic()
        self._exact = False  # Until the answer comes, what is stored is not known.
        await self._send(lambda xcom: xcom.set(self._value(place, exact)))
        self._stored, self._exact = place, exact
        self._confirmed_at, self._saved_at = began, time.monotonic()

    def _value(self, place: dict[str, Any], exact: bool) -> dict[str, Any]:
        about = {"of": self._of, "holder": self._holder, "exact": exact}
        return place | about | {"verdict": self.verdict and self.verdict.to_json()}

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
        except Exception as error:  # No job is worth losing for this.
            if not self._has_warned:
                self._log.warning(
                    "The place in the log cannot be kept, so a restart may repeat lines. %s", error
                )
            self._has_warned = True
            return None
