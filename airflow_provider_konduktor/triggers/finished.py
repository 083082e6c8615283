"""Start a DAG when a JobSet ends.

A DAG file holds this trigger, so all that it needs to run is imported when it runs.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID

if TYPE_CHECKING:
    from airflow.triggers.shared_stream import SharedStreamProducer

STATES = ("Completed", "Failed", "Deleted")


class JobSetFinishedTrigger(BaseEventTrigger):
    """For an `AssetWatcher`: fires for each matching JobSet that ends, ours or not. See docs/assets.md.

    It changes nothing in the cluster. JobSets that had ended before it first ran are passed over.

    Args:
        name: A pattern for the JobSet's name, such as "ingest-*".
        namespace: By default the connection's.
        konduktor_conn_id: As for `KonduktorHook`.
        label_selector: As for kubectl, such as "team=vision,stage in (a,b)".
        states: Which endings count. "Deleted" is a JobSet that was deleted before it ended by itself.
    """

    def __init__(
        self,
        name: str = "*",
        namespace: str | None = None,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        *,
        label_selector: str = "",
        states: Collection[str] = ("Completed", "Failed"),
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if not (isinstance(name, str) and name):
            raise ValueError(f'name must be a pattern, such as "ingest-*", not {name!r}.')
        if not isinstance(label_selector, str):
            raise ValueError(f'label_selector must be text, such as "team=vision", not {label_selector!r}.')
        if not states or not set(states) <= set(STATES):
            raise ValueError(f"states must be a list of some of {', '.join(STATES)}, not {states!r}.")
        self.name = name
        self.namespace = namespace
        self.konduktor_conn_id = konduktor_conn_id
        self.label_selector = label_selector
        self.states = sorted(set(states))

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("name", "namespace", "konduktor_conn_id", "label_selector", "states")
        path = f"{type(self).__module__}.{type(self).__qualname__}"
        return path, {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        from airflow_provider_konduktor._runtime.triggerer.finished_stream import batches

        async with aclosing(batches(self)) as found:
            async for batch in found:
                for event in batch:
                    yield event

    # A triggerer takes the three below in place of run: only a shared stream hears when an event is stored.
    def shared_stream_key(self) -> int:
        return id(self)

    @classmethod
    def create_shared_stream_producer(cls, kwargs: dict[str, Any]) -> SharedStreamProducer:
        from airflow_provider_konduktor._runtime.triggerer.finished_stream import AckingProducer

        return AckingProducer()

    async def filter_shared_stream(self, shared_stream: AsyncIterator[Any]) -> AsyncIterator[TriggerEvent]:
        from airflow_provider_konduktor._runtime.triggerer.finished_stream import batches

        (await anext(shared_stream)).set_result(batches(self))
        async for batch in shared_stream:
            for event in batch:
                yield event
