"""This is the base class of the triggers that follow one JobSet or one Deployment."""

import time
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, ClassVar

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_konduktor._airflow.cancellation import has_timed_out
from airflow_provider_konduktor._airflow.trigger_xcom import TriggerXCom
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._runtime.triggerer.saved_position import XCOM_KEY, SavedPosition
from airflow_provider_konduktor._runtime.triggerer.trigger_run import TriggerRun
from airflow_provider_konduktor._runtime.triggerer.wait_marker import WAIT_KEY, WaitMarker


class FollowingTrigger(BaseTrigger):
    """A trigger that follows one object in the cluster, logs its progress, and fires once.

    Attributes:
        _classpath: The class's path as Airflow's database holds it. It must never change.
        _stored: The arguments that Airflow stores besides the four common ones.
    """

    _classpath: ClassVar[str]
    _stored: ClassVar[tuple[str, ...]]

    def __init__(
        self, name: str, namespace: str | None, konduktor_conn_id: str | None, min_seconds: float, owns: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name = name
        self.namespace = namespace
        self.konduktor_conn_id = konduktor_conn_id
        self.min_seconds = min_seconds
        self.owns = owns
        self.subject = f"{namespace}/{name}"
        self.created_at = time.monotonic()
        self._run: TriggerRun[Any] | None = None

    @abstractmethod
    def _new_run(self) -> TriggerRun[Any]: ...

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("name", "namespace", "konduktor_conn_id", "min_seconds", *self._stored)
        return self._classpath, {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        self._run = self._new_run()
        yield TriggerEvent(await self._run.run())

    async def cleanup(self) -> None:
        if self._run:
            await self._run.cleanup(has_timed_out(self))

    def begin_wait(self, ti: Any, position: LogPosition | None) -> None:
        """Store what the trigger needs, on a worker that has logged up to `position` and now defers."""
        if self.owns:
            WaitMarker(ti, self.subject).open_on_worker()
        if self.owns or position:
            SavedPosition(ti, self.subject, self.log).save_on_worker(position or LogPosition())

    @staticmethod
    def end_wait(ti: Any) -> None:
        """Delete what a trigger has stored, on the worker that has resumed."""
        for key in (WAIT_KEY, XCOM_KEY):
            with suppress(Exception):  # Airflow deletes a task's XComs when its next try starts.
                TriggerXCom(ti, key).delete_on_worker()
