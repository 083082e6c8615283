"""JobSetFinishedTrigger at work: its events, and its record of those that Airflow has stored."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import TriggerEvent
from airflow.triggers.shared_stream import AdvanceItem, SharedStreamProducer

from airflow_provider_konduktor._core.jobs.status.outcome import Outcome
from airflow_provider_konduktor._core.jobs.watch.finished import watch_finished_jobs
from airflow_provider_konduktor._core.kube.pool import connect
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import aload_settings
from airflow_provider_konduktor.exceptions import ClusterError

if TYPE_CHECKING:
    from airflow_provider_konduktor.triggers.finished import JobSetFinishedTrigger


async def batches(trigger: JobSetFinishedTrigger) -> AsyncGenerator[list[TriggerEvent], None]:
    """Airflow would restart a watcher that fails each second, so it waits and tries again by itself."""
    reported = AssetReportedJobs(trigger)
    while True:
        try:
            settings = await aload_settings(trigger.konduktor_conn_id)
            async with connect(settings.access) as cluster:
                namespace = await settings.namespace_for(cluster, trigger.namespace)
                ended = watch_finished_jobs(
                    cluster, namespace, trigger.label_selector, trigger.name, trigger.states, reported
                )
                async with aclosing(ended):
                    async for batch in ended:
                        yield [_event(*each) for each in batch]
        except ClusterError as error:
            trigger.log.error(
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

    def __init__(self, trigger: JobSetFinishedTrigger) -> None:
        watched = [
            trigger.konduktor_conn_id,
            trigger.namespace,
            trigger.name,
            trigger.label_selector,
            trigger.states,
        ]
        self.key = f"konduktor.finished.{hashlib.sha256(json.dumps(watched).encode()).hexdigest()[:12]}"
        # Airflow makes one trigger of equal ones, and offers no public way to list its assets.
        self._stores = list(trigger.asset_state_store._by_name.values()) if trigger.asset_state_store else []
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


class AckingProducer(SharedStreamProducer):
    """Asks its one subscriber for `batches`, and takes the next only when Airflow has stored the last."""

    async def open_stream(self) -> AsyncIterator[tuple[Any, Any]]:
        yield (handed := asyncio.get_running_loop().create_future()), None
        async with aclosing(await handed) as source:
            async for batch in source:
                yield batch, (stored := asyncio.Event())
                await stored.wait()

    async def advance(self, batch: Sequence[AdvanceItem]) -> None:
        for stored, outcome in batch:
            if not outcome.is_clean:
                raise ClusterError(
                    "Airflow did not confirm that it has stored the events. They will be sent again."
                )
            if stored:
                stored.set()
