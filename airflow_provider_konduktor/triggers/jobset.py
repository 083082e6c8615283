"""Wait for a JobSet in the triggerer."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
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
from airflow_provider_konduktor.cluster.client import PATIENCE_SECONDS
from airflow_provider_konduktor.cluster.pool import Cluster, connect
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
RECONNECT_SECONDS = 30

_stops: set[asyncio.Task[Any]] = set()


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
        owns_job: Stop the job if a limit passes, or a person ends or clears the deferred task.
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
        self._cleared = self._taken_away = False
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
        except asyncio.CancelledError as cancellation:
            self._taken_away = bool(cancellation.args)
            raise
        finally:
            guard.cancel()
        yield TriggerEvent(outcome.to_json())

    async def on_kill(self) -> None:
        if self.owns_job and (reason := await self._reason_to_stop()):
            await self._stop_for_good(reason)

    async def cleanup(self) -> None:
        """A deferral that times out gets no on_kill, and its task may wait long for a worker."""
        limit = getattr(self, "timeout_after", None)
        if (
            self.owns_job
            and self._taken_away
            and limit
            and limit < datetime.now(UTC)
            and await self._is_held()
        ):
            await self._stop_for_good(task_states.TIMED_OUT)

    async def _take_a_turn(self) -> Outcome | None:
        """None if another triggerer took over."""
        saved = self._saved = SavedBookmark(self.task_instance, f"{self.namespace}/{self.name}", self.log)
        try:
            await saved.claim()
            outcome = saved.verdict or await self._follow(saved)
            await saved.close(save=True)
            if self.owns_job and outcome.gave_up:
                # Now, since a paused DAG or a full pool can keep the task from a worker for long.
                await saved.keep_verdict(outcome)
                return replace(
                    outcome, last_lines=outcome.last_lines | await self._stop(outcome.reason_to_stop)
                )
            return outcome
        except Displaced:
            await saved.close(save=False)
            await asyncio.sleep(DISPLACED_SECONDS)
            return None
        except asyncio.CancelledError as cancellation:
            # Airflow gives a reason when it takes the trigger away, and none when it shuts down.
            with suppress(TimeoutError, Displaced):
                await asyncio.wait_for(saved.close(save=not cancellation.args), SHUTDOWN_SECONDS)
            raise
        finally:
            await saved.close(save=False)

    async def _follow(self, saved: SavedBookmark) -> Outcome:
        timeouts = Timeouts(self.queue_timeout, self.startup_timeout)
        how = Following(chosen_ranks(self.log_ranks), timeouts, bookmark=saved.bookmark, owned=self.owns_job)
        try:
            async with self._connect() as (cluster, ref), aclosing(follow(cluster, ref, how)) as events:
                while not isinstance(event := await anext(events), Outcome):
                    await saved.before_showing(event)
                    log_event(self.log, event)
                    saved.shown(event)
                return event
        except ClusterError as error:
            # As an event, so that the task raises the same error as it would without deferring.
            job = JobSummary(self.name, self.namespace or "", self.uid, UNKNOWN)
            return Outcome(job, Failure("ClusterError", str(error)))

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[tuple[Cluster, JobRef]]:
        """The connection worked for the worker that made the job, so here it may only need some time."""
        give_up_at = time.monotonic() + PATIENCE_SECONDS * self.owns_job
        while self._settings is None:
            try:
                self._settings = await aload_settings(self.konduktor_conn_id)
            except ClusterError as error:
                if time.monotonic() >= give_up_at:
                    raise
                self.log.warning("Trying again for up to %g s. %s", PATIENCE_SECONDS, error)
                await asyncio.sleep(RECONNECT_SECONDS)
        async with connect(self._settings.access) as cluster:
            if self.owns_job:
                cluster.trust_credentials()
            yield (
                cluster,
                JobRef(self.name, await self._settings.namespace_for(cluster, self.namespace), self.uid),
            )

    async def _is_held(self) -> bool:
        return self._saved is not None and await self._saved.is_held()

    async def _stop_when_cleared(self) -> None:
        while self.owns_job and self.task_instance and not self._cleared:
            await until_stateless(self.task_instance)
            if await self._is_held():
                self._cleared = True
                await self._stop_for_good(task_states.CLEARED)

    async def _reason_to_stop(self) -> str | None:
        """Airflow also calls on_kill in a triggerer that stalled and lost the trigger to another."""
        if not (ti := self.task_instance):
            return None
        question = task_states.question(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
        state = task_states.state_in(await ask(question))
        if state in task_states.ENDED:
            return task_states.in_words(state)
        # A retry passes through these states too, but only after another triggerer has ended the wait.
        if state in (None, "scheduled", "queued") and await self._is_held():
            return task_states.CLEARED
        self.log.info("%s is left as it is, since the task is %s.", self.name, state or "to run again")
        return None

    async def _stop_for_good(self, reason: str) -> None:
        """It goes on if the trigger is cancelled: on_kill gets 30 s, and an outage may last longer."""
        _stops.add(task := asyncio.create_task(self._stop(reason)))
        task.add_done_callback(_stops.discard)
        log_last_lines(self.log, await asyncio.shield(task))

    async def _stop(self, reason: str) -> dict[str, list[str]]:
        """Returns the last lines of the ranks that were not streamed."""
        try:
            async with self._connect() as (cluster, ref):
                if stopped := await stop.delete_unless_over(cluster, await lookup.find_jobset(cluster, ref)):
                    self.log.info("Stopped %s, because %s.", self.name, reason)
                    return await lookup.parting_lines(cluster, stopped, chosen_ranks(self.log_ranks))
        except ClusterError as error:
            self.log.error(
                "%s may not have been stopped. KonduktorCleanupOperator would. %s", self.name, error
            )
        return {}
