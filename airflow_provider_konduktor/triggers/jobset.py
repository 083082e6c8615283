"""Wait for a JobSet in the triggerer."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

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
from airflow_provider_konduktor.jobs.deadlines import Timeouts
from airflow_provider_konduktor.jobs.follow import Following, follow
from airflow_provider_konduktor.jobs.outcome import UNKNOWN, Failure, JobRef, JobSummary, Outcome
from airflow_provider_konduktor.reporting import log_event
from airflow_provider_konduktor.triggers import erasure
from airflow_provider_konduktor.triggers.bookmark import Displaced, SavedBookmark
from airflow_provider_konduktor.triggers.cancellation import keeping_the_reason
from airflow_provider_konduktor.triggers.stopper import Stopper
from airflow_provider_konduktor.triggers.supervisor import logs_written

# Airflow 3.3 fails a task that resumes before the scheduler has heard that its last worker exited, and
# that worker's supervisor often takes 5 s to notice (apache/airflow#72716).
HANDOVER_SECONDS = 10
# A trigger that another triggerer has taken is cancelled well within this. If not, it is ours again.
DISPLACED_SECONDS = 20
# A triggerer that shuts down no longer hears answers, but still acts on what it is sent.
SHUTDOWN_SECONDS = 3
RECONNECT_SECONDS = 30


def deferral_timeout(left: timedelta) -> timedelta:
    """A timeout resumes the task too, so it must not come before the handover is done."""
    return max(left, timedelta(seconds=HANDOVER_SECONDS))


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
        self._taken_away = self._has_printed = False
        self._stopper = Stopper(self)
        self._settings: Settings | None = None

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
        if (ti := self.task_instance) and erasure.was_erased(ti):
            self.log.warning("%s", erasure.ERASED_NOTICE)
        guard = asyncio.create_task(self._stopper.when_cleared()) if self.owns_job else None
        try:
            outcome = None
            while outcome is None:
                outcome = await self._take_a_turn()
            await asyncio.sleep(earliest - time.monotonic())
            if ti:
                await logs_written()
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
                erasure.remember(ti)
        yield TriggerEvent(outcome.to_json())

    async def cleanup(self) -> None:
        if self.owns_job and self._taken_away:
            await self._stopper.part()

    async def _take_a_turn(self) -> Outcome | None:
        """None if another triggerer took over."""
        saved = self._bookmark(self.task_instance)
        try:
            return await keeping_the_reason(self._see_it_through(saved))
        except Displaced:
            await saved.close(save=False)
            await asyncio.sleep(DISPLACED_SECONDS)
            return None
        except asyncio.CancelledError as cancellation:
            with suppress(TimeoutError, Displaced):
                async with asyncio.timeout(SHUTDOWN_SECONDS):
                    await saved.close(save=not cancellation.args)
            raise
        except Exception:
            with suppress(Displaced):
                await keeping_the_reason(saved.end_wait())
            raise
        finally:
            await saved.close(save=False)

    async def _see_it_through(self, saved: SavedBookmark) -> Outcome:
        await saved.claim(opened=self.owns_job)
        outcome = saved.verdict or await self._follow(saved)
        await saved.close(save=True)
        if self.owns_job and outcome.gave_up:
            # Now, since a paused DAG or a full pool can keep the task from a worker for long.
            await saved.keep_verdict(outcome)
            return replace(
                outcome, last_lines=outcome.last_lines | await self._stopper.stop(outcome.reason_to_stop)
            )
        if self.owns_job and outcome.job.state == UNKNOWN:
            await saved.end_wait()
        return outcome

    async def _follow(self, saved: SavedBookmark) -> Outcome:
        timeouts = Timeouts(self.queue_timeout, self.startup_timeout)
        how = Following(chosen_ranks(self.log_ranks), timeouts, bookmark=saved.bookmark, owned=self.owns_job)
        try:
            async with self._connect() as (cluster, ref), aclosing(follow(cluster, ref, how)) as events:
                while not isinstance(event := await anext(events), Outcome):
                    await saved.before_showing(event)
                    log_event(self.log, event)
                    saved.shown(event)
                    self._has_printed = True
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

    def _bookmark(self, ti: Any) -> SavedBookmark:
        return SavedBookmark(ti, f"{self.namespace}/{self.name}", self.log)
