"""JobSetFinishedTrigger at work: its events, and its record of those that Airflow has stored."""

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
    """The arguments of `JobSetFinishedTrigger`. Their order is part of a stored key."""

    konduktor_conn_id: str | None
    namespace: str | None
    name: str
    label_selector: str
    states: list[str]


async def batches(
    options: FinishedJobsOptions, stores: list[Any], log: Logger
) -> AsyncGenerator[list[TriggerEvent], None]:
    """Airflow would restart a watcher that fails each second, so it waits and tries again by itself."""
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
                        yield [_event(*each) for each in batch]
        except ClusterError as error:
            log.error(
                "No JobSets are being watched. Trying again in %s s. %s",
                timings.connection_retry_interval,
                error,
            )
            await asyncio.sleep(timings.connection_retry_interval)


def _event(jobset: Object, outcome: Outcome) -> TriggerEvent:
    """With no lines of the log, since the right to read an asset is not the right to read a log."""
    failure = outcome.failure and asdict(replace(outcome.failure, last_lines=[]))
    labels = jobset["metadata"].get("labels", {})
    return TriggerEvent(asdict(outcome.job) | {"failure": failure, "labels": labels})


class AssetReportedJobs:
    """In the state store of each asset that the trigger feeds. With no asset, in memory."""

    def __init__(self, options: FinishedJobsOptions, stores: list[Any]) -> None:
        digest = hashlib.sha256(json.dumps(astuple(options)).encode()).hexdigest()
        self.key = f"konduktor.finished.{digest[:12]}"
        self._stores = stores
        self._kept: set[str] | None = None

    async def load(self) -> set[str] | None:
        # In a thread, since the store has no async methods before Airflow 3.3.2.
        values: list[Any] = [await asyncio.to_thread(store.get, self.key) for store in self._stores]
        known = [each["told"] for each in values if each]
        return set().union(*known) if known else self._kept

    async def save(self, marks: set[str]) -> None:
        self._kept = set(marks)
        value: Any = {"told": sorted(marks)}
        for store in self._stores:
            await asyncio.to_thread(store.set, self.key, value)
