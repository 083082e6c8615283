"""Wait for a JobSet in the triggerer."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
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
from airflow_provider_konduktor.cluster.pool import connect
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.hooks.connection import aload_settings
from airflow_provider_konduktor.jobs.follow import Following, follow
from airflow_provider_konduktor.jobs.outcome import UNKNOWN, Failure, JobRef, JobSummary, Outcome
from airflow_provider_konduktor.jobs.startup import Timeouts
from airflow_provider_konduktor.reporting import log_event

# Airflow 3.3 fails a task that resumes before the scheduler has heard that its last worker exited, and
# that worker's supervisor often takes 5 s to notice (apache/airflow#72716).
HANDOVER_SECONDS = 10


class JobSetTrigger(BaseTrigger):
    """Follows one JobSet, streams its logs, and fires once with the outcome. It stops nothing.

    The event has the keys of a job's summary, and `failure`, which is None if the job completed.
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
        )
        return f"{type(self).__module__}.{type(self).__qualname__}", {
            name: getattr(self, name) for name in names
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        earliest = time.monotonic() + self.min_seconds
        try:
            outcome = await self._follow()
        except ClusterError as error:
            # As an event, so that the task raises the same error as it would without deferring.
            job = JobSummary(self.name, self.namespace or "", self.uid, UNKNOWN)
            outcome = Outcome(job, Failure("ClusterError", str(error)))
        await asyncio.sleep(earliest - time.monotonic())
        yield TriggerEvent(outcome.to_json())

    async def _follow(self) -> Outcome:
        settings = await aload_settings(self.konduktor_conn_id)
        how = Following(chosen_ranks(self.log_ranks), Timeouts(self.queue_timeout, self.startup_timeout))
        async with connect(settings.access) as cluster:
            ref = JobRef(self.name, await settings.namespace_for(cluster, self.namespace), self.uid)
            async with aclosing(follow(cluster, ref, how)) as events:
                while not isinstance(event := await anext(events), Outcome):
                    log_event(self.log, event)
                return event
