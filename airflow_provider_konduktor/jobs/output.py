"""Stream the logs of chosen ranks into one bounded queue."""

import asyncio
from collections.abc import AsyncIterator, Container, Mapping
from contextlib import aclosing, suppress

from airflow_provider_konduktor.cluster.client import ApiError, Client, retrying
from airflow_provider_konduktor.cluster.logs import Cursor, LogSource, read_log
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.jobs.events import Note, Output
from airflow_provider_konduktor.jobs.ranks import Rank
from airflow_provider_konduktor.jobs.result import without_frames

Batches = AsyncIterator[tuple[list[str], Cursor]]

QUEUED_BATCHES = 16
# Once its container has ended, a stream gets this long to say more. The end of a log never decides anything.
LINGER_SECONDS = 3
LAST_READ_PATIENCE = 10


async def tail(
    client: Client, source: LogSource, count: int | None, patience: float = LAST_READ_PATIENCE
) -> list[str]:
    """The last lines of a log, or all of them. Raises ClusterError if they cannot be had."""

    async def once() -> list[str]:
        return [line async for lines, _ in read_log(client, source, Cursor(), tail=count) for line in lines]

    return await retrying(patience)(once)


class LogStreams:
    """A reader for each started container of `ranks`. Sets `wake` whenever there is news."""

    def __init__(
        self, client: Client, ranks: Container[int], cursors: Mapping[str, Cursor], wake: asyncio.Event
    ) -> None:
        self.client = client
        self.closing = False
        self._ranks = ranks
        self._cursors = cursors
        self._wake = wake
        self._queue: asyncio.Queue[Output | Note] = asyncio.Queue(QUEUED_BATCHES)
        self._readers: dict[str, _Reader] = {}

    def update(self, ranks: list[Rank]) -> None:
        for rank in ranks:
            if rank.number not in self._ranks:
                continue
            for container in rank.containers:
                # Pods that share a rank, and a container's own restarts, each have a log of their own.
                key = f"{rank.uid}/{container['name']}/{container.get('restartCount', 0)}"
                running = "running" in container["state"]
                if key not in self._readers and (running or "terminated" in container["state"]):
                    reader = _Reader(self, rank, container["name"], key, self._cursors.get(key, Cursor()))
                    reader.task.add_done_callback(lambda _: self._wake.set())
                    self._readers[key] = reader
                self._end_readers(key, including_this=rank.gone or not running)

    def _end_readers(self, key: str, including_this: bool) -> None:
        container, _, restarts = key.rpartition("/")
        for ended in [f"{container}/{int(restarts) - 1}", *([key] if including_this else [])]:
            if reader := self._readers.get(ended):
                reader.end()

    def close(self) -> None:
        """Read what there is, and wait for no more."""
        self.closing = True
        for reader in self._readers.values():
            reader.hurry()

    def take(self) -> list[Output | Note]:
        return [self._queue.get_nowait() for _ in range(self._queue.qsize())]

    @property
    def is_drained(self) -> bool:
        done = [reader.task for reader in self._readers.values() if reader.task.done()]
        for task in done:
            task.result()
        return self._queue.empty() and len(done) == len(self._readers)

    async def put(self, event: Output | Note) -> None:
        await self._queue.put(event)
        self._wake.set()

    async def cancel(self) -> None:
        tasks = [reader.task for reader in self._readers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Reader:
    def __init__(self, streams: LogStreams, rank: Rank, container: str, key: str, cursor: Cursor) -> None:
        self._streams = streams
        self._source = rank.log_source(container)
        self._label = f"rank {rank.number}" + ("" if container == rank.main_container else f" {container}")
        self._key = key
        self._cursor = cursor
        self._ended = False
        self._hurried = asyncio.Event()
        self._timer: asyncio.Timeout | None = None
        self.task = asyncio.create_task(self._run())

    def end(self) -> None:
        """The container has ended."""
        if not self._ended:
            self._ended = True
            self.hurry()

    def hurry(self) -> None:
        self._hurried.set()
        if self._timer and self._timer.when() is None:
            self._timer.reschedule(self._deadline())

    def _deadline(self) -> float | None:
        """An ended container's stream may hold the last of a deleted pod. A live one can be read again."""
        if not self._hurried.is_set():
            return None
        return asyncio.get_running_loop().time() + (LINGER_SECONDS if self._ended else 0)

    async def _run(self) -> None:
        try:
            while not self._hurried.is_set():
                await self._follow()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._hurried.wait(), 1)
            # A stream can end early and cleanly, so only a plain read shows that nothing is left.
            await retrying(LAST_READ_PATIENCE)(self._read, follow=False)
        except ClusterError as error:
            gone = isinstance(error, ApiError) and error.status in (400, 404)
            if not (gone and self._cursor.stamp):
                cause = "its pod is gone" if gone else error
                await self._streams.put(Note(f"The log of {self._label} cannot be read: {cause}"))

    async def _follow(self) -> None:
        try:
            await self._read(follow=True)
        except TimeoutError:
            pass
        except ApiError as error:
            if not error.passing and error.status != 400:
                raise

    async def _read(self, follow: bool) -> None:
        batches = read_log(
            self._streams.client, self._source, self._cursor, follow=follow, ended=lambda: self._ended
        )
        async with aclosing(batches):
            while batch := await self._next(batches, follow):
                lines, cursor = batch
                await self._streams.put(Output(self._label, without_frames(lines), self._key, cursor))
                self._cursor = cursor
                if follow and self._streams.closing and not self._ended:
                    return  # The container outlives the wait, and may never stop talking.

    async def _next(self, batches: Batches, follow: bool) -> tuple[list[str], Cursor] | None:
        if not follow:
            return await anext(batches, None)
        try:
            async with asyncio.timeout_at(self._deadline()) as self._timer:
                return await anext(batches, None)
        finally:
            self._timer = None
