"""Produce the events of `JobSetFinishedTrigger`, and record which of them Airflow has stored."""

import asyncio
import hashlib
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

from airflow.triggers.base import TriggerEvent

from airflow_provider_konduktor._core.jobs.status.outcome import Outcome
from airflow_provider_konduktor._core.jobs.watch.finished import watch_finished_jobs
from airflow_provider_konduktor._core.kube.pool import connect
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import aload_settings
from airflow_provider_konduktor.exceptions import ClusterError


@dataclass(frozen=True)
class FinishedJobsOptions:
    """The arguments of `JobSetFinishedTrigger`, whose order is part of a stored key and must not change."""

    konduktor_conn_id: str | None
    namespace: str | None
    name: str
    label_selector: str
    states: list[str]


async def batches(
    options: FinishedJobsOptions, stores: list[Any], log: Logger
) -> AsyncGenerator[list[TriggerEvent], None]:
    """Yield batches of events for the JobSets that end, forever.

    Airflow would restart a failed watcher every second, so after an error this waits and tries again by
    itself.
    """
    reported = AssetReportedJobs(options, stores)
    while True:
        try:
            settings = await aload_settings(options.konduktor_conn_id)
            async with connect(settings.access) as cluster:
                namespace = await settings.namespace_for(cluster, options.namespace)
                ended = watch_finished_jobs(
                    cluster, namespace, options.label_selector, options.name, options.states, reported
                )
                async with aclosing(ended):
                    async for batch in ended:
                        yield [_event(jobset, outcome) for jobset, outcome in batch]
        except ClusterError as error:
            delay = timings.connection_retry_interval
            log.error("No JobSets are being watched. Trying again in %s s. %s", delay, error)
            await asyncio.sleep(delay)


def _event(jobset: Object, outcome: Outcome) -> TriggerEvent:
    """Return the event for a JobSet that has ended.

    It has no log lines, because permission to read an asset is not permission to read a log.
    """
    failure = outcome.failure and asdict(replace(outcome.failure, last_lines=[]))
    labels = jobset["metadata"].get("labels", {})
    return TriggerEvent(asdict(outcome.job) | {"failure": failure, "labels": labels})


class AssetReportedJobs:
    """The set of jobs that have been reported, kept in the state store of each asset that the trigger feeds.

    If there is no asset, the set is kept in memory.
    """

    def __init__(self, options: FinishedJobsOptions, stores: list[Any]) -> None:
        digest = hashlib.sha256(json.dumps(astuple(options)).encode()).hexdigest()
        self.key = f"konduktor.finished.{digest[:12]}"
        self._stores = stores
        self._in_memory: set[str] | None = None

    async def load(self) -> set[str] | None:
        # This needs a thread, since the store has no async methods before Airflow 3.3.2.
        values: list[Any] = [await asyncio.to_thread(store.get, self.key) for store in self._stores]
        known = [value["told"] for value in values if value]
        return set().union(*known) if known else self._in_memory

    async def save(self, marks: set[str]) -> None:
        self._in_memory = set(marks)
        value: Any = {"told": sorted(marks)}
        for store in self._stores:
            await asyncio.to_thread(store.set, self.key, value)
