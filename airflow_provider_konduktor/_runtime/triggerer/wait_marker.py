"""Record that a deferred task is still waiting for its job, which decides whether a trigger may stop the job.

A task's state does not always tell. It is "scheduled" both after a Clear and on its way to a retry that will
adopt the job, and a triggerer that wakes from a stall may still hold the trigger of a try that has ended. So
the worker stores this XCom before it defers and deletes it when it has resumed. A trigger that fires with its
job still running overwrites it.

Unlike the saved log position, the marker is not best effort: its methods raise when Airflow does not answer.
"""

import asyncio
import time
from typing import Any

from airflow_provider_konduktor._airflow import supervisor
from airflow_provider_konduktor._airflow.trigger_xcom import TriggerXCom
from airflow_provider_konduktor._core.timings import timings

WAIT_KEY = "konduktor.wait"


class WaitMarker:
    """The marker of one try's wait for `subject`.

    A marker that another try or another wait has stored counts as closed.
    """

    def __init__(self, ti: Any, subject: str) -> None:
        self._xcom = TriggerXCom(ti, WAIT_KEY)
        self._value = f"{ti.id}/{subject}"
        self._closed = False

    def open_on_worker(self) -> None:
        self._xcom.set_on_worker(self._value)

    async def is_open(self) -> bool:
        return bool(await self._xcom.get() == self._value)

    async def close(self) -> None:
        self._closed = True
        if await self.is_open():
            await self._xcom.set("closed")

    async def open_if_missing(self) -> None:
        """Open the wait for a trigger that has just started, unless its worker has done so.

        A user's own operator does not, nor did version 0.1.0. But the marker is also missing if this
        triggerer has stalled and the wait is over, so Airflow first gets time to cancel the trigger.
        """
        await supervisor.wait_until_idle()
        while not (self._closed or await self.is_open()):
            began = time.monotonic()
            await asyncio.sleep(timings.reassignment_pause)
            has_stalled = time.monotonic() - began > timings.position_lease
            if not (has_stalled or self._closed):
                await self._xcom.set(self._value)
                return
