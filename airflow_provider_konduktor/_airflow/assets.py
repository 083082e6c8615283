"""Read an asset's events and state store, and learn when Airflow has stored a trigger's event.

A task's context offers events and the state store only for the task's inlets, and a DAG that an asset
schedules need not list it as one. So `finished_jobs` builds the two accessors itself.

A trigger's `run` never learns whether its event was stored. Airflow confirms that only to a shared stream in
acknowledging mode. So `AcknowledgedTrigger` opens a shared stream that has itself as the only subscriber.
"""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from airflow.sdk.execution_time.context import AssetStateStoreAccessor, InletEventsAccessor
from airflow.triggers.base import BaseEventTrigger, TriggerEvent
from airflow.triggers.shared_stream import AdvanceItem, SharedStreamProducer

from airflow_provider_konduktor.exceptions import ClusterError

__all__ = ["AcknowledgedTrigger", "AssetStateStoreAccessor", "InletEventsAccessor"]


class AcknowledgedTrigger(BaseEventTrigger):
    """An event trigger whose next batch of events is requested only after Airflow has stored the last one."""

    @abstractmethod
    def batches(self) -> AsyncGenerator[list[TriggerEvent], None]: ...

    def asset_state_stores(self) -> list[Any]:
        """Return the state store of each asset that the trigger feeds.

        There can be several, because Airflow runs equal triggers only once.
        """
        return list(self.asset_state_store._by_name.values()) if self.asset_state_store else []

    async def run(self) -> AsyncIterator[TriggerEvent]:
        async with aclosing(self.batches()) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    # A triggerer calls the next three methods in place of `run`.
    def shared_stream_key(self) -> int:
        return id(self)

    @classmethod
    def create_shared_stream_producer(cls, kwargs: dict[str, Any]) -> SharedStreamProducer:
        return AckingProducer()

    async def filter_shared_stream(self, shared_stream: AsyncIterator[Any]) -> AsyncIterator[TriggerEvent]:
        # The producer cannot see the trigger, so it first sends a future to get the batches through.
        (await anext(shared_stream)).set_result(self.batches())
        async for batch in shared_stream:
            for event in batch:
                yield event


class AckingProducer(SharedStreamProducer):
    """A producer that takes the next batch from its subscriber only when Airflow has stored the last one."""

    async def open_stream(self) -> AsyncIterator[tuple[Any, Any]]:
        source_future = asyncio.get_running_loop().create_future()
        yield source_future, None
        async with aclosing(await source_future) as source:
            async for batch in source:
                stored = asyncio.Event()
                yield batch, stored
                await stored.wait()

    async def advance(self, batch: Sequence[AdvanceItem]) -> None:
        for stored, outcome in batch:
            if not outcome.is_clean:
                raise ClusterError(
                    "Airflow did not confirm that it has stored the events. They will be sent again."
                )
            if stored:
                stored.set()
