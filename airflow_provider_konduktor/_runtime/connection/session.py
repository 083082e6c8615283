"""Run the async engine from synchronous code."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import cached_property
from typing import Any, TypeVar, TypeVarTuple

from anyio.from_thread import BlockingPortal, start_blocking_portal

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitor, JobMonitorOptions
from airflow_provider_konduktor._core.kube.credentials import Credentials
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.pool import Cluster, connect_alone
from airflow_provider_konduktor._core.monitor.events import Event
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitor, RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome, RolloutRef
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
TOLD_TO_STOP = "The worker was told to stop."


class Interrupted(KonduktorError):
    """The worker got SIGTERM."""


class Session:
    """The event loop has its own thread: on the main one it would swallow execution_timeout's signal."""

    def __init__(self, portal: BlockingPortal, cluster: Cluster, settings: Settings) -> None:
        self.settings = settings
        self._portal = portal
        self._cluster = cluster
        self._loop = portal.call(asyncio.get_running_loop)
        self._interruption = asyncio.Event()
        self._interrupted_at: float | None = None
        self._insisting = False

    def interrupt(self) -> None:
        """Make the present call, and any later one, raise Interrupted. Safe in a signal's handler."""
        self._interrupted_at = self._interrupted_at or time.monotonic()
        self._loop.call_soon_threadsafe(self._interruption.set)

    def check(self) -> None:
        """For long work on the calling thread."""
        if self._interrupted_at:
            raise Interrupted(TOLD_TO_STOP)

    def ignore_sigterm(self) -> None:
        """From now on no call is interrupted."""
        self._insisting = True

    def call(
        self,
        function: Callable[[Cluster, *Arguments], Awaitable[T]],
        *arguments: *Arguments,
        seconds: float | None = None,
    ) -> T:
        """Raises TimeoutError after `seconds`."""

        async def in_time() -> T:
            async with asyncio.timeout(seconds):
                return await function(self._cluster, *arguments)

        return self._run(in_time, timings.request_grace_after_sigterm)

    def namespace(self, chosen: str | None) -> str:
        return self.call(self.settings.namespace_for, chosen)

    def follow(
        self, ref: JobRef, how: JobMonitorOptions, on_event: Callable[[Event], None]
    ) -> Outcome | None:
        return self.relay(lambda cluster: JobMonitor(cluster, ref, how).events(), Outcome, on_event)

    def follow_rollout(
        self, ref: RolloutRef, how: RolloutMonitorOptions, on_event: Callable[[Event], None]
    ) -> RolloutOutcome | None:
        return self.relay(
            lambda cluster: RolloutMonitor(cluster, ref, how).events(), RolloutOutcome, on_event
        )

    def relay(
        self,
        start: Callable[[Cluster], AsyncGenerator[Any, None]],
        last: type[T],
        on_event: Callable[[Event], None],
    ) -> T | None:
        """`on_event` runs on the calling thread, and may therefore call Airflow."""
        with self._portal.wrap_async_context_manager(_pumped(start(self._cluster))) as take:
            while event := self._run(take, grace=0):
                if isinstance(event, last):
                    return event
                on_event(event)
        return None

    def _run(self, start: Callable[[], Awaitable[T]], grace: float) -> T:
        future = self._portal.start_task_soon(self._unless_interrupted, start, grace)
        try:
            return future.result()
        except ApiError as error:
            # The same error as after a deferral.
            raise ClusterError(str(error)) from None
        finally:
            future.cancel()  # If a signal's handler has raised.

    async def _unless_interrupted(self, start: Callable[[], Awaitable[T]], grace: float) -> T:
        if self._insisting:
            return await start()
        work, signal = asyncio.ensure_future(start()), asyncio.ensure_future(self._interruption.wait())
        try:
            await asyncio.wait([work, signal], return_when=asyncio.FIRST_COMPLETED)
            if self._interrupted_at:
                left = self._interrupted_at + grace - time.monotonic()
                if left <= 0 or not (await asyncio.wait([work], timeout=left))[0]:
                    raise Interrupted(TOLD_TO_STOP)
            return work.result()
        finally:
            work.cancel()
            signal.cancel()
            await asyncio.gather(work, signal, return_exceptions=True)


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
def open_session(
    settings: Settings, credentials: Credentials | None = None, retry_timeout: float | None = None
) -> Iterator[Session]:
    """With the `credentials` of an earlier session, their plugin need not run again."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(connect_alone(settings.access, credentials)) as cluster,
    ):
        cluster.retry_timeout = retry_timeout
        yield Session(portal, cluster, settings)


class Connector:
    """Opens sessions to one cluster. It reads the settings and runs a credentials plugin only once."""

    def __init__(self, read_settings: Callable[[], Settings], retry_timeout: float | None = None) -> None:
        self._read_settings = read_settings
        self._retry_timeout = retry_timeout

    @cached_property
    def settings(self) -> Settings:
        return self._read_settings()

    @cached_property
    def _credentials(self) -> Credentials:
        return Credentials(self.settings.access)

    @contextmanager
    def open(self, namespace: str | None = None) -> Iterator[tuple[Session, str]]:
        """Yield a session and the namespace to use, which is the connection's unless one is given."""
        with open_session(self.settings, self._credentials, self._retry_timeout) as session:
            yield session, session.namespace(namespace)
