"""Run the async engine from synchronous code."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, contextmanager
from functools import cached_property
from typing import Any, TypeVar, TypeVarTuple

from anyio.from_thread import BlockingPortal, start_blocking_portal

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitor, JobMonitorOptions
from airflow_provider_konduktor._core.kube.credentials import Credentials
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.pool import Cluster, connect_unshared
from airflow_provider_konduktor._core.monitor.events import Event
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitor, RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome, RolloutRef
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import Settings, load_settings
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
OnEvent = Callable[[Event], None]
SIGTERM_MESSAGE = "The worker was told to stop."


class Interrupted(KonduktorError):
    """The worker got SIGTERM."""


class Session:
    """A synchronous connection to a cluster, for a worker, a hook or a command.

    The event loop has a thread of its own. On the main thread, it would swallow the exception that Airflow's
    signal handler raises for `execution_timeout`.
    """

    def __init__(self, portal: BlockingPortal, cluster: Cluster, settings: Settings) -> None:
        self.settings = settings
        self._portal = portal
        self._cluster = cluster
        self._loop = portal.call(asyncio.get_running_loop)
        self._interruption = asyncio.Event()
        self._interrupted_at: float | None = None
        self._ignores_sigterm = False

    def interrupt(self) -> None:
        """Make the current call, and any later one, raise `Interrupted`.

        This is safe to call from a signal handler.
        """
        self._interrupted_at = self._interrupted_at or time.monotonic()
        self._loop.call_soon_threadsafe(self._interruption.set)

    def check(self) -> None:
        """Raise `Interrupted` if the worker got SIGTERM, for long work that runs on the calling thread."""
        if self._interrupted_at:
            raise Interrupted(SIGTERM_MESSAGE)

    def ignore_sigterm(self) -> None:
        """Let all later calls run to their end, even after SIGTERM."""
        self._ignores_sigterm = True

    def call(
        self,
        function: Callable[[Cluster, *Arguments], Awaitable[T]],
        *arguments: *Arguments,
        seconds: float | None = None,
    ) -> T:
        """Run `function(cluster, *arguments)` on the event loop, and raise TimeoutError after `seconds`."""

        async def with_timeout() -> T:
            async with asyncio.timeout(seconds):
                return await function(self._cluster, *arguments)

        return self._run(with_timeout, timings.request_grace_after_sigterm)

    def namespace(self, explicit: str | None) -> str:
        return self.call(self.settings.namespace_for, explicit)

    def sleep(self, seconds: float) -> None:
        """Wait, unless SIGTERM comes first."""
        self._run(lambda: asyncio.sleep(seconds), grace=0)

    def follow(self, ref: JobRef, options: JobMonitorOptions, on_event: OnEvent) -> Outcome | None:
        return self.stream(lambda cluster: JobMonitor(cluster, ref, options).events(), Outcome, on_event)

    def follow_rollout(
        self, ref: RolloutRef, options: RolloutMonitorOptions, on_event: OnEvent
    ) -> RolloutOutcome | None:
        return self.stream(
            lambda cluster: RolloutMonitor(cluster, ref, options).events(), RolloutOutcome, on_event
        )

    def stream(
        self, start: Callable[[Cluster], AsyncGenerator[Any, None]], result_type: type[T], on_event: OnEvent
    ) -> T | None:
        """Pass the events of a generator to `on_event`, and return the first item of `result_type`.

        `on_event` runs on the calling thread, and may therefore call Airflow.
        """
        with self._portal.wrap_async_context_manager(_run_in_task(start(self._cluster))) as take:
            while event := self._run(take, grace=0):
                if isinstance(event, result_type):
                    return event
                on_event(event)
        return None

    def _run(self, start: Callable[[], Awaitable[T]], grace: float) -> T:
        future = self._portal.start_task_soon(self._unless_interrupted, start, grace)
        try:
            return future.result()
        except ApiError as error:
            # Raise the same type of error as a task that had deferred would.
            raise ClusterError(str(error)) from None
        finally:
            future.cancel()  # The work is still running if a signal handler has raised.

    async def _unless_interrupted(self, start: Callable[[], Awaitable[T]], grace: float) -> T:
        if self._ignores_sigterm:
            return await start()
        work = asyncio.ensure_future(start())
        signal = asyncio.ensure_future(self._interruption.wait())
        try:
            await asyncio.wait([work, signal], return_when=asyncio.FIRST_COMPLETED)
            if self._interrupted_at:
                left = self._interrupted_at + grace - time.monotonic()
                if left <= 0 or not (await asyncio.wait([work], timeout=left))[0]:
                    raise Interrupted(SIGTERM_MESSAGE)
            return work.result()
        finally:
            work.cancel()
            signal.cancel()
            await asyncio.gather(work, signal, return_exceptions=True)


@asynccontextmanager
async def _run_in_task(items: AsyncGenerator[T, None]) -> AsyncIterator[Callable[[], Awaitable[T | None]]]:
    """Yield a function that returns the generator's next item, or None at its end.

    One task runs the generator from start to end, so that it can be cancelled at any point.
    """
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
    """Yield a session to the cluster of `settings`.

    Pass the `credentials` of an earlier session to avoid running their exec plugin again.
    """
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(connect_unshared(settings.access, credentials)) as cluster,
    ):
        cluster.retry_timeout = retry_timeout
        yield Session(portal, cluster, settings)


class Connector:
    """A factory of sessions that reads its settings and runs a credentials plugin only once."""

    def __init__(
        self,
        read_settings: Callable[[], Settings],
        retry_timeout: float | None = None,
        conn_id: str | None = None,
    ) -> None:
        self.conn_id = conn_id
        self.retry_timeout = retry_timeout
        self._read_settings = read_settings

    @classmethod
    def of(cls, conn_id: str | None, retry_timeout: float | None = None) -> "Connector":
        return cls(lambda: load_settings(conn_id), retry_timeout, conn_id)

    @cached_property
    def settings(self) -> Settings:
        return self._read_settings()

    @cached_property
    def _credentials(self) -> Credentials:
        return Credentials(self.settings.access)

    def session(self) -> AbstractContextManager[Session]:
        return open_session(self.settings, self._credentials, self.retry_timeout)

    @contextmanager
    def open(self, namespace: str | None = None) -> Iterator[tuple[Session, str]]:
        """Yield a session and the namespace to use, which is the connection's unless one is given."""
        with self.session() as session:
            yield session, session.namespace(namespace)
