"""Wait for a JobSet in the triggerer."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_konduktor import task_states
from airflow_provider_konduktor.arguments import (
    DEFAULT_CONN_ID,
    LogRanks,
    Seconds,
    check_log_ranks,
    check_seconds,
    chosen_ranks,
)
from airflow_provider_konduktor.cluster import client
from airflow_provider_konduktor.cluster.errors import ApiError
from airflow_provider_konduktor.cluster.pool import connect
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.hooks.connection import Settings, aload_settings
from airflow_provider_konduktor.jobs import lookup, stop
from airflow_provider_konduktor.jobs.deadlines import Timeouts
from airflow_provider_konduktor.jobs.follow import Following, follow
from airflow_provider_konduktor.jobs.outcome import UNKNOWN, Failure, JobRef, JobSummary, Outcome
from airflow_provider_konduktor.reporting import log_event, log_last_lines
from airflow_provider_konduktor.triggers.bookmark import Displaced, SavedBookmark, ask
from airflow_provider_konduktor.triggers.clears import until_stateless

# Airflow 3.3 fails a task that resumes before the scheduler has heard that its last worker exited, and
# that worker's supervisor often takes 5 s to notice (apache/airflow#72716).
HANDOVER_SECONDS = 10
# A trigger that another triggerer has taken is cancelled well within this. If not, it is ours again.
DISPLACED_SECONDS = 20
# A triggerer that shuts down no longer hears answers, but still acts on what it is sent.
SHUTDOWN_SECONDS = 3
RECONNECT_SECONDS = 10

# Airflow gives on_kill 30 s, and an outage of the cluster may last longer.
_stops: set[asyncio.Task[None]] = set()


class JobSetTrigger(BaseTrigger):
    """Follows one JobSet, streams its logs, and fires once with the outcome.

    The event has the keys of a job's summary, `last_lines`, and `failure`, which is None on success.
    Airflow stores these arguments as plain text, so they hold a connection's id and never its content.

    Args:
        name: The JobSet's name.
        namespace: By default the connection's.
        konduktor_conn_id: As for `KonduktorHook`.
        uid: Wait for that very JobSet, and fail if it is gone. Without it, wait for one to appear.
        log_ranks: The ranks whose logs to stream, or "all".
        queue_timeout: Fire with a QueueTimeout if no rank has a node for this long.
        startup_timeout: Fire with a StartupError if the ranks take longer than this to start.
        min_seconds: Fire no sooner than this after starting.
        owns_job: Stop the job if a person ends or clears the deferred task. Otherwise it stops nothing.
    """

    def __init__(
        self,
        name: str,
        namespace: str | None = None,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        *,
        uid: str | None = None,
        log_ranks: LogRanks = (),
        queue_timeout: Seconds = None,
        startup_timeout: Seconds = None,
        min_seconds: float = 0,
        owns_job: bool = False,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name = name
        self.namespace = namespace
        self.konduktor_conn_id = konduktor_conn_id
        self.uid = uid
        self.log_ranks = check_log_ranks(log_ranks)
        self.queue_timeout = check_seconds("queue_timeout", queue_timeout)
        self.startup_timeout = check_seconds("startup_timeout", startup_timeout)
        self.min_seconds = min_seconds
        self.owns_job = owns_job
        self._cleared = False
        self._settings: Settings | None = None
        self._saved: SavedBookmark | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = (
            "name",
            "namespace",
            "konduktor_conn_id",
            "uid",
            "log_ranks",
            "queue_timeout",
            "startup_timeout",
            "min_seconds",
            "owns_job",
        )
        return f"{type(self).__module__}.{type(self).__qualname__}", {
            name: getattr(self, name) for name in names
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        earliest = time.monotonic() + self.min_seconds
        guard = asyncio.create_task(self._stop_when_cleared())
        try:
            outcome = None
            while outcome is None:
                outcome = await self._take_a_turn()
            await asyncio.sleep(earliest - time.monotonic())
            if self._cleared:
                # No task waits for an event, so Airflow would start the trigger again, and wipe its log.
                await asyncio.Future()
        finally:
            guard.cancel()
        yield TriggerEvent(outcome.to_json())

    async def on_kill(self) -> None:
        if self.owns_job and (reason := await self._reason_to_stop()):
            _stops.add(task := asyncio.create_task(self._stop(reason)))
            task.add_done_callback(_stops.discard)
            await asyncio.shield(task)

    async def _stop_when_cleared(self) -> None:
        while self.owns_job and self.task_instance and not self._cleared:
            await until_stateless(self.task_instance)
            if self._saved and await self._saved.is_held():
                self._cleared = True
                await self._stop(task_states.CLEARED)

    async def _take_a_turn(self) -> Outcome | None:
        """None if another triggerer took over."""
        saved = self._saved = SavedBookmark(self.task_instance, f"{self.namespace}/{self.name}", self.log)
        try:
            await saved.claim()
            outcome = await self._follow_patiently(saved)
            await saved.close(save=True)
            return outcome
        except Displaced:
            await saved.close(save=False)
            await asyncio.sleep(DISPLACED_SECONDS)
            return None
        except asyncio.CancelledError as cancellation:
            # Airflow gives a reason when it takes the trigger away, and none when it shuts down.
            with suppress(TimeoutError):
                await asyncio.wait_for(saved.close(save=not cancellation.args), SHUTDOWN_SECONDS)
            raise
        finally:
            await saved.close(save=False)

    async def _follow_patiently(self, saved: SavedBookmark) -> Outcome:
        """The worker's connection worked, so a triggerer whose own does not may only need some time."""
        first_failed_at = -math.inf
        while True:
            began = time.monotonic()
            try:
                return await self._follow(saved)
            except ClusterError as error:
                now, patience = time.monotonic(), client.PATIENCE_SECONDS
                is_new = first_failed_at == -math.inf or now - began > patience
                first_failed_at = now if is_new else first_failed_at
                forbidden = isinstance(error, ApiError) and error.status == 403
                if forbidden or not self.owns_job or now - first_failed_at >= patience:
                    # As an event, so that the task raises the same error as it would without deferring.
                    job = JobSummary(self.name, self.namespace or "", self.uid, UNKNOWN)
                    return Outcome(job, Failure("ClusterError", str(error)))
                if is_new:
                    self.log.warning("Trying again for up to %g s. %s", patience, error)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _follow(self, saved: SavedBookmark) -> Outcome:
        settings = self._settings = await aload_settings(self.konduktor_conn_id)
        timeouts = Timeouts(self.queue_timeout, self.startup_timeout)
        how = Following(chosen_ranks(self.log_ranks), timeouts, bookmark=saved.bookmark, owned=self.owns_job)
        async with connect(settings.access) as cluster:
            ref = JobRef(self.name, await settings.namespace_for(cluster, self.namespace), self.uid)
            async with aclosing(follow(cluster, ref, how)) as events:
                while not isinstance(event := await anext(events), Outcome):
                    await saved.before_showing(event)
                    log_event(self.log, event)
                    saved.shown(event)
                return event

    async def _reason_to_stop(self) -> str | None:
        """Airflow also calls on_kill in a triggerer that stalled and lost the trigger to another."""
        if not (ti := self.task_instance):
            return None
        state = task_states.state_in(
            await ask(task_states.question(ti.dag_id, ti.run_id, ti.task_id, ti.map_index))
        )
        if state in task_states.ENDED:
            return task_states.in_words(state)
        # A retry passes through these states too, but only after another triggerer has ended the wait.
        if state in (None, "scheduled", "queued") and self._saved and await self._saved.is_held():
            return task_states.CLEARED
        self.log.info("%s is left as it is, since the task is %s.", self.name, state or "to run again")
        return None

    async def _stop(self, reason: str) -> None:
        try:
            settings = self._settings or await aload_settings(self.konduktor_conn_id)
            async with connect(settings.access) as cluster:
                ref = JobRef(self.name, await settings.namespace_for(cluster, self.namespace), self.uid)
                if stopped := await stop.delete_unless_over(cluster, await lookup.find_jobset(cluster, ref)):
                    self.log.info("Stopped %s, because %s.", self.name, reason)
                    streamed = chosen_ranks(self.log_ranks)
                    log_last_lines(self.log, await lookup.parting_lines(cluster, stopped, streamed))
        except ClusterError as error:
            self.log.error(
                "%s may not have been stopped. KonduktorCleanupOperator would. %s", self.name, error
            )
