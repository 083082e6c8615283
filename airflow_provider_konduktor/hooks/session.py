"""Run the async engine from synchronous code."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import TypeVar, TypeVarTuple

from anyio.from_thread import BlockingPortal, start_blocking_portal

from airflow_provider_konduktor.cluster.pool import Cluster, connect
from airflow_provider_konduktor.hooks.connection import Settings
from airflow_provider_konduktor.jobs.events import Event
from airflow_provider_konduktor.jobs.follow import Following, follow
from airflow_provider_konduktor.jobs.outcome import JobRef, Outcome

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Session:
    """The event loop has its own thread: on the main one it would swallow execution_timeout's signal."""

    def __init__(self, portal: BlockingPortal, cluster: Cluster, settings: Settings) -> None:
        self.settings = settings
        self._portal = portal
        self._cluster = cluster

    def call(self, function: Callable[[Cluster, *Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
        future = self._portal.start_task_soon(function, self._cluster, *arguments)
        try:
            return future.result()
        finally:
            future.cancel()  # If a signal's handler has raised.

    def namespace(self, chosen: str | None) -> str:
        return self.call(self.settings.namespace_for, chosen)

    def follow(self, ref: JobRef, how: Following, on_event: Callable[[Event], None]) -> Outcome | None:
        """`on_event` runs on the calling thread, and may therefore call Airflow."""
        with self._portal.wrap_async_context_manager(_pumped(follow(self._cluster, ref, how))) as take:
            while event := self._portal.call(take):
                if isinstance(event, Outcome):
                    return event
                on_event(event)
        return None


@asynccontextmanager
async def _pumped(items: AsyncGenerator[T, None]) -> AsyncIterator[Callable[[], Awaitable[T | None]]]:
    """One task runs the generator from start to end, so that it can be cancelled wherever it is."""
    queue: asyncio.Queue[T | Exception | None] = asyncio.Queue(1)

    async def pump() -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    await queue.put(item)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    async def take() -> T | None:
        item = await queue.get()
        if isinstance(item, Exception):
            raise item
        return item

    task = asyncio.create_task(pump())
    try:
        yield take
    finally:
        task.cancel()
        await asyncio.wait([task])


@contextmanager
def open_session(settings: Settings) -> Iterator[Session]:
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(connect(settings.access)) as cluster,
    ):
        yield Session(portal, cluster, settings)
