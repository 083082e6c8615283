"""Read one container's log to its end: each line once, and a note for what cannot be had."""

import asyncio
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.kube.pod_logs import Batch, Cursor, read_log
from airflow_provider_konduktor._core.monitor.events import Note, Output
from airflow_provider_konduktor._core.pods.log_tail import LAST_LINES, shortened
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.pods.result import FRAME_SEARCH_LINES, frames_in, without_frames
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

FAILURES_BEFORE_A_NOTE = 5


class LogReader:
    def __init__(
        self,
        client: Client,
        pod: Pod,
        container: str,
        key: str,
        cursor: Cursor,
        put: Callable[[Output | Note], Awaitable[None]],
    ) -> None:
        self.pod = pod
        self.source = pod.log_source(container)
        self.label = f"{pod.noun} {pod.number}" + ("" if container == pod.main_container else f" {container}")
        self.cursor = cursor
        self.recent: deque[str] = deque(maxlen=LAST_LINES)
        self.frames: deque[str] = deque(maxlen=FRAME_SEARCH_LINES)
        self.ended = False
        self.task: asyncio.Task[None]
        self._client = client
        self._key = key
        self._put = put
        self._closed_at: float | None = None
        self._hurried = asyncio.Event()
        self._timer: asyncio.Timeout | None = None
        self._whole_if_begun_by = float("inf")
        self._read_to_the_end = False

    def start(self, started_at: float, earlier: list["LogReader"]) -> None:
        """`earlier` has the rank's other logs, and `started_at` is when this one's container started."""
        if time.time() > started_at + timings.log_earliest_rotation:
            self._whole_if_begun_by = started_at + timings.log_earliest_rotation
        self.task = asyncio.create_task(self._run(earlier))

    def end(self, restarted: bool = False) -> None:
        """The container has ended."""
        if restarted:
            self.source = replace(self.source, previous=True)
        if not self.ended:
            self.ended = True
            self._hurry()

    def close(self) -> None:
        self._closed_at = time.monotonic()
        self._hurry()

    def _hurry(self) -> None:
        self._hurried.set()
        if self._timer and self._timer.when() is None:
            self._timer.reschedule(self._deadline(follow=True))

    def _deadline(self, follow: bool) -> float | None:
        """An ended container's stream may hold the last of a deleted pod. A live one can be read again."""
        if not self._hurried.is_set():
            return None
        retry_timeout = timings.log_linger * self.ended if follow else timings.log_final_read_timeout
        return asyncio.get_running_loop().time() + retry_timeout

    async def _run(self, earlier: list["LogReader"]) -> None:
        if self.cursor.done:
            return
        await self._emit([])
        if finishing := [reader.task for reader in earlier if reader.ended]:
            await asyncio.wait(finishing, timeout=timings.log_final_read_timeout)
        for reader in earlier:
            if reader.pod.uid != self.pod.uid and not reader.task.done():
                reader.label = f"{self.pod.noun} {self.pod.number}, old pod {reader.source.pod}"
        try:
            await self._follow()
            # A stream can end early and cleanly, so only a plain read shows that nothing is left.
            await self._read_the_rest()
        except ClusterError as error:
            gone = isinstance(error, ApiError) and error.status in (400, 404)
            if not (gone and self._read_to_the_end):
                part = "rest of the log" if self.cursor.stamp else "log"
                cause = "its pod is gone, and any lines that it still held." if gone else error
                await self._put(Note(f"The {part} of {self.label} cannot be read: {cause}"))
            if not gone:
                return
        self.cursor = self.cursor._replace(done=self.ended)
        await self._emit([])

    async def _follow(self) -> None:
        failures = 0
        while not self._hurried.is_set():
            pause, before = 1.0, self.cursor
            try:
                await self._read(follow=True)
                failures = 0
            except TimeoutError:
                pass
            except ApiError as error:
                if not error.retryable and error.status != 400:
                    raise
                failures = failures + 1 if self.cursor == before else 0
                pause = _pause(error, failures)
                # With no answer at all, the job is merely quiet, or else the outage has a note of its own.
                if failures == FAILURES_BEFORE_A_NOTE and error.status:
                    await self._put(Note(f"The log of {self.label} cannot be read just now. {error}"))
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._hurried.wait()

    async def _read_the_rest(self) -> None:
        failures = 0
        while True:
            try:
                return await self._read(follow=False)
            except TimeoutError:
                error = ApiError(f"No answer came in {timings.log_final_read_timeout} s.")
            except ApiError as failure:
                error = failure
            waited = 0 if self._closed_at is None else time.monotonic() - self._closed_at
            if not error.retryable or waited >= timings.log_final_read_timeout:
                raise error
            await asyncio.sleep(_pause(error, failures := failures + 1))

    async def _read(self, follow: bool) -> None:
        batches = read_log(self._client, self.source, self.cursor, follow=follow, ended=lambda: self.ended)
        before = self.cursor
        try:
            async with aclosing(batches):
                while batch := await self._next(batches, follow):
                    await self._take(batch)
                    if follow and self._closed_at is not None and not self.ended:
                        return  # The container outlives the wait, and may never stop talking.
        except (ApiError, TimeoutError) as error:
            # The kubelet ends a stream with a complaint if the container is removed under it.
            gone = getattr(error, "status", 0) in (400, 404)
            self._read_to_the_end = gone and (self._read_to_the_end or self.cursor != before)
            raise
        self._read_to_the_end = True

    async def _next(self, batches: AsyncIterator[Batch], follow: bool) -> Batch | None:
        try:
            async with asyncio.timeout_at(self._deadline(follow)) as self._timer:
                return await anext(batches, None)
        finally:
            self._timer = None

    async def _take(self, batch: Batch) -> None:
        self._read_to_the_end &= not batch.lines
        if (begins := batch.unjoined_at) and self.cursor.stamp and not self._read_to_the_end:
            gap = f"was rotated while it was not being read. Lines after {self.cursor.stamp[:19]}Z"
            overlap = ", or a few may repeat" * (bool(batch.lines) and begins < self.cursor.stamp)
            await self._put(Note(f"The log of {self.label} {gap} may be missing{overlap}."))
        elif begins and not self.cursor.stamp and parse_time(begins) > self._whole_if_begun_by:
            gap = f"begins at {begins[:19]}Z. If the node has rotated it, earlier lines are missing"
            await self._put(Note(f"The log of {self.label} {gap}."))
        self.cursor, lines = batch.cursor, without_frames(batch.lines)
        self.frames += frames_in(batch.lines)
        self.recent += shortened(lines[-LAST_LINES:])
        await self._emit(lines)

    async def _emit(self, lines: list[str]) -> None:
        await self._put(Output(self.label, lines, self._key, self.cursor))


def _pause(error: ApiError, failures: int) -> float:
    return error.retry_after + min(failures, 10) * random.uniform(0.2, 0.5) + 0.2
