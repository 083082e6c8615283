"""Run a monitor in the triggerer: print its events, survive a failover, and stop what the task abandons."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from airflow_provider_konduktor._airflow import log_truncation
from airflow_provider_konduktor._airflow.cancellation import is_shutdown, preserving_cancel_message
from airflow_provider_konduktor._airflow.supervisor import logs_written
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.kube.pool import Cluster, connect
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.monitor.events import Event, LogPosition
from airflow_provider_konduktor._core.monitor.loop import Monitor
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.connection.places import Place
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor._runtime.reporting import log_event, log_last_lines
from airflow_provider_konduktor._runtime.triggerer.saved_position import LeaseLost, SavedPosition
from airflow_provider_konduktor._runtime.triggerer.settings_cache import settings_since
from airflow_provider_konduktor._runtime.triggerer.stop_handler import StopHandler
from airflow_provider_konduktor._runtime.triggerer.wait_marker import WaitMarker
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError

OutcomeT = TypeVar("OutcomeT", Outcome, RolloutOutcome)


@dataclass(frozen=True)
class TriggerOptions:
    """What both triggers need.

    Attributes:
        subject: Identifies the wait in the task's XComs.
        owns: Whether the job or the rollout must end when its task does.
        created_at: The monotonic time at which Airflow created the trigger.
    """

    name: str
    namespace: str | None
    konduktor_conn_id: str | None
    min_seconds: float
    subject: str
    owns: bool
    created_at: float


class TriggerRun(ABC, Generic[OutcomeT]):
    """One run of a trigger.

    `ti` is None when a trigger is run outside a task, and nothing is stored then.
    """

    # This text follows the name in the error that is logged when a stop fails.
    _stop_failure_hint: ClassVar[str]
    _kind: ClassVar[str]

    def __init__(self, options: TriggerOptions, ti: Any, log: Logger) -> None:
        self._options = options
        self._ti = ti
        self._log = log
        self._settings: dict[str | None, Settings] = {}
        self._logged_at = time.monotonic()
        self._has_printed = False
        self._cancelled_by_airflow = False
        self._wait = WaitMarker(ti, options.subject) if ti and options.owns else None
        self._stop_handler = self._wait and StopHandler(options.name, ti, self._wait, self._stop_and_log, log)

    @abstractmethod
    def _monitor(self, cluster: Cluster, place: Place, position: LogPosition) -> Monitor[OutcomeT]: ...

    @abstractmethod
    def _task_defers_again(self, outcome: OutcomeT) -> bool: ...

    def _uid(self, position: LogPosition) -> str | None:
        return None

    @property
    def _may_be_elsewhere(self) -> bool:
        """Return whether the object may be in another cluster. An owner is given the right connection."""
        return not self._options.owns

    @abstractmethod
    def _outcome_of_error(self, error: KonduktorError) -> OutcomeT:
        """Return the outcome that makes the task raise the same error as it would without deferring."""

    @abstractmethod
    async def _stop(self, cluster: Cluster, namespace: str, reason: str) -> dict[str, list[str]]:
        """Stop the job or the rollout, and return the last lines of the logs that were not streamed."""

    async def run(self) -> dict[str, Any]:
        """Return the payload of the trigger's event."""
        earliest = time.monotonic() + self._options.min_seconds
        ti, handler = self._ti, self._stop_handler
        if ti and log_truncation.was_erased(ti):
            self._log.warning("%s", log_truncation.ERASED_NOTICE)
        self._logged_at = time.monotonic()
        clear_check = asyncio.create_task(handler.stop_when_cleared()) if handler else None
        try:
            outcome = None
            while outcome is None:
                outcome = await self._run_with_lease()
            await asyncio.sleep(earliest - time.monotonic())
            if ti:
                await logs_written(self._logged_at)
            if handler and handler.was_cleared:
                # No task waits for an event, so Airflow would start the trigger again and erase its log.
                await asyncio.Future()
            if ti and self._task_defers_again(outcome) and log_truncation.keep(ti):
                self._has_printed = False
        except asyncio.CancelledError as cancellation:
            self._cancelled_by_airflow = not is_shutdown(cancellation)
            raise
        finally:
            if clear_check:
                clear_check.cancel()
            if ti and self._has_printed:
                log_truncation.remember(ti)
        return outcome.to_json()

    async def cleanup(self, timed_out: bool) -> None:
        if self._stop_handler and self._cancelled_by_airflow:
            await self._stop_handler.on_cancelled(timed_out)

    async def _run_with_lease(self) -> OutcomeT | None:
        """Follow the object while we hold the lease, and return None if another triggerer takes it over."""
        saved = SavedPosition(self._ti, self._options.subject, self._log)
        try:
            return await preserving_cancel_message(self._claim_and_follow(saved))
        except LeaseLost:
            await saved.close(save=False)
            await asyncio.sleep(timings.lease_lost_pause)
            return None
        except asyncio.CancelledError as cancellation:
            with suppress(TimeoutError, LeaseLost):
                async with asyncio.timeout(timings.shutdown_save_timeout):
                    await saved.close(save=is_shutdown(cancellation))
            raise
        except Exception:
            await preserving_cancel_message(self._leave_for_next_try())
            raise
        finally:
            await saved.close(save=False)

    async def _claim_and_follow(self, saved: SavedPosition) -> OutcomeT:
        await saved.claim(saved_by_worker=self._options.owns)
        return await self._follow(saved)

    async def _follow(self, saved: SavedPosition) -> OutcomeT:
        try:
            async with self._connect(self._options.konduktor_conn_id):  # This keeps its credentials loaded.
                outcome = await self._follow_across_clusters(saved)
        except KonduktorError as error:
            await self._leave_for_next_try()
            outcome = self._outcome_of_error(error)
        await saved.close(save=True)
        return outcome

    async def _follow_across_clusters(self, saved: SavedPosition) -> OutcomeT:
        """Do in the triggerer what `places.follow_job` does on a worker."""
        options = self._options
        outcome: OutcomeT | None = None
        while True:
            place = await self._locate(self._uid(saved.position))
            if place.is_moving:
                await asyncio.sleep(timings.location_poll_interval)
                continue
            async with self._connect(place.connection or options.konduktor_conn_id) as (cluster, _):
                if outcome and not await places.has_moved_to(cluster, self._kind, place):
                    return outcome
                outcome = await self._print_events(self._monitor(cluster, place, saved.position), saved)
            if not (self._may_be_elsewhere and outcome.was_deleted):
                return outcome

    async def _locate(self, uid: str | None) -> Place:
        options, location = self._options, None
        async with self._connect(options.konduktor_conn_id) as (cluster, settings):
            ref = JobRef(options.name, await settings.namespace_for(cluster, options.namespace), uid)
            if self._may_be_elsewhere:
                location = await places.read_location(
                    cluster, self._kind, ref, await settings.namespace_for(cluster, None)
                )
        if location:
            async with self._connect(location.connection or options.konduktor_conn_id) as (cluster, _):
                if found := await places.find_at(cluster, location):
                    return found
        return Place(None, ref, location)

    async def _print_events(self, monitor: Monitor[OutcomeT], saved: SavedPosition) -> OutcomeT:
        async with aclosing(monitor.events()) as events:
            while isinstance(event := await anext(events), Event):
                await saved.before_showing(event)
                log_event(self._log, event)
                saved.shown(event)
                self._has_printed = True
                self._logged_at = time.monotonic()
            return event

    async def _leave_for_next_try(self) -> None:
        """Close the wait, because the trigger is ending while its job may still run."""
        try:
            if self._wait:
                await self._wait.close()
        except Exception as error:  # The worker that resumes closes it too.
            self._log.warning("Airflow did not record the end of the wait. %s", error)

    async def _try_to_stop(self, reason: str) -> dict[str, list[str]]:
        try:
            async with self._connect(self._options.konduktor_conn_id) as (cluster, settings):
                namespace = await settings.namespace_for(cluster, self._options.namespace)
                return await self._stop(cluster, namespace, reason)
        except KonduktorError as error:
            self._log.error("%s %s %s", self._options.name, self._stop_failure_hint, error)
            return {}
        finally:
            self._logged_at = time.monotonic()

    async def _stop_and_log(self, reason: str) -> None:
        log_last_lines(self._log, await self._try_to_stop(reason))

    @asynccontextmanager
    async def _connect(self, address: str | None) -> AsyncIterator[tuple[Cluster, Settings]]:
        """Yield the cluster of a connection, and its settings.

        An owning trigger retries a connection that fails, since the same one worked for the worker.
        """
        options = self._options
        timeout = timings.api_retry_timeout if options.owns else 0
        give_up_at = time.monotonic() + timeout
        while address not in self._settings:
            try:
                self._settings[address] = await settings_since(options.created_at, address)
            except ClusterError as error:
                if time.monotonic() >= give_up_at:
                    raise
                self._log.warning("Trying again for up to %g s. %s", timeout, error)
                await asyncio.sleep(timings.connection_retry_interval)
        async with connect(self._settings[address].access) as cluster:
            if options.owns:
                cluster.trust_credentials()
            yield cluster, self._settings[address]
