"""What our triggers share: a place in the log that survives a failover, and an eye on their task."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_konduktor._airflow import log_truncation
from airflow_provider_konduktor._airflow.cancellation import preserving_cancel_message
from airflow_provider_konduktor._airflow.supervisor import logs_written
from airflow_provider_konduktor._core.jobs.status.outcome import Outcome
from airflow_provider_konduktor._core.kube.pool import Cluster, connect
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor._runtime.reporting import log_event
from airflow_provider_konduktor._runtime.triggerer.saved_position import LeaseLost, SavedPosition
from airflow_provider_konduktor._runtime.triggerer.settings_cache import settings_since
from airflow_provider_konduktor._runtime.triggerer.stop_handler import Stopper
from airflow_provider_konduktor.exceptions import ClusterError

Verdict = Outcome | RolloutOutcome
T = TypeVar("T")


def deferral_timeout(left: timedelta) -> timedelta:
    """A timeout resumes the task too, so it must not come before the handover is done."""
    return max(left, timedelta(seconds=timings.min_deferral))


class FollowingTrigger(BaseTrigger):
    """Follows one thing in the cluster, prints its events, and fires once.

    Attributes:
        _stored: The arguments that Airflow stores, as plain text.
        _if_not_stopped: Follows the name, in the error for a stop that failed.
        _owns: What it follows ends when its task does.
    """

    _stored: ClassVar[tuple[str, ...]]
    _if_not_stopped: ClassVar[str]

    def __init__(
        self, name: str, namespace: str | None, konduktor_conn_id: str | None, min_seconds: float, owns: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name = name
        self.namespace = namespace
        self.konduktor_conn_id = konduktor_conn_id
        self.min_seconds = min_seconds
        self._owns = owns
        self._subject = f"{namespace}/{name}"
        self._taken_away = self._has_printed = False
        self._made_at = self._logged_at = time.monotonic()
        self._stopper = Stopper(self)
        self._settings: Settings | None = None

    @abstractmethod
    async def _see_it_through(self, saved: SavedPosition) -> Verdict: ...

    @abstractmethod
    async def _stop(self, reason: str) -> dict[str, list[str]]:
        """Returns last lines that were not streamed."""

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("name", "namespace", "konduktor_conn_id", "min_seconds", *self._stored)
        return f"{type(self).__module__}.{type(self).__qualname__}", {
            name: getattr(self, name) for name in names
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        earliest = time.monotonic() + self.min_seconds
        if (ti := self.task_instance) and log_truncation.was_erased(ti):
            self.log.warning("%s", log_truncation.ERASED_NOTICE)
        self._logged_at = time.monotonic()
        guard = asyncio.create_task(self._stopper.when_cleared()) if self._owns else None
        try:
            outcome = None
            while outcome is None:
                outcome = await self._take_a_turn()
            await asyncio.sleep(earliest - time.monotonic())
            if ti:
                await logs_written(self._logged_at)
            if self._stopper.cleared:
                # No task waits for an event, so Airflow would start the trigger again, and wipe its log.
                await asyncio.Future()
        except asyncio.CancelledError as cancellation:
            self._taken_away = bool(cancellation.args)
            raise
        finally:
            if guard:
                guard.cancel()
            if ti and self._has_printed:
                log_truncation.remember(ti)
        yield TriggerEvent(outcome.to_json())

    async def cleanup(self) -> None:
        if self._owns and self._taken_away:
            await self._stopper.part()

    async def _take_a_turn(self) -> Verdict | None:
        """None if another triggerer took over."""
        saved = self._bookmark(self.task_instance)
        try:
            return await preserving_cancel_message(self._see_it_through(saved))
        except LeaseLost:
            await saved.close(save=False)
            await asyncio.sleep(timings.lease_lost_pause)
            return None
        except asyncio.CancelledError as cancellation:
            with suppress(TimeoutError, LeaseLost):
                async with asyncio.timeout(timings.shutdown_save_timeout):
                    await saved.close(save=not cancellation.args)
            raise
        except Exception:
            with suppress(LeaseLost):
                await preserving_cancel_message(saved.end_wait())
            raise
        finally:
            await saved.close(save=False)

    async def _show(self, events: AsyncGenerator[Any, None], last: type[T], saved: SavedPosition) -> T:
        async with aclosing(events):
            while not isinstance(event := await anext(events), last):
                await saved.before_showing(event)
                log_event(self.log, event)
                saved.shown(event)
                self._has_printed, self._logged_at = True, time.monotonic()
            return event

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[tuple[Cluster, str]]:
        """The connection worked for the worker that made the job, so here it may only need some time."""
        give_up_at = time.monotonic() + timings.api_retry_timeout * self._owns
        while self._settings is None:
            try:
                self._settings = await settings_since(self._made_at, self.konduktor_conn_id)
            except ClusterError as error:
                if time.monotonic() >= give_up_at:
                    raise
                self.log.warning("Trying again for up to %g s. %s", timings.api_retry_timeout, error)
                await asyncio.sleep(timings.connection_retry_interval)
        async with connect(self._settings.access) as cluster:
            if self._owns:
                cluster.trust_credentials()
            yield cluster, await self._settings.namespace_for(cluster, self.namespace)

    def _bookmark(self, ti: Any) -> SavedPosition:
        return SavedPosition(ti, self._subject, self.log)
