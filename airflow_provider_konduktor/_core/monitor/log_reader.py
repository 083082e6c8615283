"""Read one container's log to its end, passing on each line once and a note for any that are lost.

A reader follows the log, and reconnects whenever the stream breaks. When the container ends or the reader is
closed, it makes one last request without `follow`, because a stream can end early with no error.
"""

import asyncio
import random
import re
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
from airflow_provider_konduktor._core.pods.log_tail import LAST_LINES, truncate_lines
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.pods.result import FRAME_SEARCH_LINES, frames_in, without_frames
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

FAILURES_BEFORE_NOTE = 5
# Every rank prints this when one fails, since that rank's pod may not exit for a while.
FAILURE_NOTICE = re.compile(r"konduktor: rank (\d{1,6}) failed$")

Put = Callable[[Output | Note], Awaitable[None]]


class LogReader:
    """Reads one container's log in a background task, and passes the events to `put`.

    Attributes:
        recent: The last lines that were read.
        frames: The lines that carry result.json.
        failed_ranks: The ranks that the log has announced as failed.
        ended: Whether the container has ended.
    """

    def __init__(self, client: Client, pod: Pod, container: str, key: str, cursor: Cursor, put: Put) -> None:
        self.pod = pod
        self.source = pod.log_source(container)
        self.label = f"{pod.noun} {pod.number}" + ("" if container == pod.main_container else f" {container}")
        self.cursor = cursor
        self.recent: deque[str] = deque(maxlen=LAST_LINES)
        self.frames: deque[str] = deque(maxlen=FRAME_SEARCH_LINES)
        self.ended = False
        self.failed_ranks: dict[int, None] = {}
        self.task: asyncio.Task[None]
        self._client = client
        self._key = key
        self._put = put
        self._closed_at: float | None = None
        self._stopping = asyncio.Event()
        self._timer: asyncio.Timeout | None = None
        self._earliest_rotation = float("inf")
        self._reached_end = False

    def start(self, started_at: float, earlier: list["LogReader"]) -> None:
        """Start reading the log of a container that started at `started_at`.

        `earlier` holds the readers of the same rank's other logs. Those that have ended may finish first.
        """
        if time.time() > started_at + timings.log_earliest_rotation:
            self._earliest_rotation = started_at + timings.log_earliest_rotation
        self.task = asyncio.create_task(self._run(earlier))

    def end(self, restarted: bool = False) -> None:
        """Finish reading, because the container has ended or has been `restarted`."""
        if restarted:
            self.source = replace(self.source, previous=True)
        if not self.ended:
            self.ended = True
            self._stop_following()

    def close(self) -> None:
        """Read what the log holds now and then stop, even if the container is still running."""
        self._closed_at = time.monotonic()
        self._stop_following()

    def _stop_following(self) -> None:
        self._stopping.set()
        if self._timer and self._timer.when() is None:
            self._timer.reschedule(self._deadline(follow=True))

    def _deadline(self, follow: bool) -> float | None:
        """Return the event loop time at which to stop waiting for the next batch, or None for no limit."""
        if not self._stopping.is_set():
            return None
        # An ended container's stream gets time to drain, because it may hold the only copy of a deleted pod's
        # last lines. A running container's log can be read again.
        linger = timings.log_linger if self.ended else 0
        return asyncio.get_running_loop().time() + (linger if follow else timings.log_final_read_timeout)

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
            await self._read_remaining()
        except ClusterError as error:
            gone = isinstance(error, ApiError) and error.status in (400, 404)
            if not (gone and self._reached_end):
                part = "rest of the log" if self.cursor.stamp else "log"
                cause = "its pod is gone, along with any unread lines." if gone else error
                await self._put(Note(f"The {part} of {self.label} cannot be read: {cause}"))
            if not gone:
                return
        self.cursor = self.cursor._replace(done=self.ended)
        await self._emit([])

    async def _follow(self) -> None:
        failures = 0
        while not self._stopping.is_set():
            pause = 1.0
            before = self.cursor
            try:
                await self._read(follow=True)
                failures = 0
            except TimeoutError:
                pass
            except ApiError as error:
                if not error.retryable and error.status != 400:
                    raise
                failures = failures + 1 if self.cursor == before else 0
                pause = _backoff(error, failures)
                # No response means that the job is only quiet, or that an outage is reported elsewhere.
                if failures == FAILURES_BEFORE_NOTE and error.status:
                    await self._put(Note(f"The log of {self.label} cannot be read just now. {error}"))
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._stopping.wait()

    async def _read_remaining(self) -> None:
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
            failures += 1
            await asyncio.sleep(_backoff(error, failures))

    async def _read(self, follow: bool) -> None:
        batches = read_log(self._client, self.source, self.cursor, follow=follow, ended=lambda: self.ended)
        before = self.cursor
        try:
            async with aclosing(batches):
                while batch := await self._next(batches, follow):
                    await self._handle(batch)
                    if follow and self._closed_at is not None and not self.ended:
                        return  # The container is still running, and may never stop printing.
        except (ApiError, TimeoutError) as error:
            # The kubelet ends a stream with an error if the container is removed while it is being read.
            gone = getattr(error, "status", 0) in (400, 404)
            self._reached_end = gone and (self._reached_end or self.cursor != before)
            raise
        self._reached_end = True

    async def _next(self, batches: AsyncIterator[Batch], follow: bool) -> Batch | None:
        try:
            async with asyncio.timeout_at(self._deadline(follow)) as self._timer:
                return await anext(batches, None)
        finally:
            self._timer = None

    async def _handle(self, batch: Batch) -> None:
        """Report any gap before the batch, and pass on its lines without the result's frames."""
        if batch.lines:
            self._reached_end = False
        starts_at = batch.log_starts_at
        if starts_at and self.cursor.stamp and not self._reached_end:
            gap = f"was rotated while it was not being read. Lines after {self.cursor.stamp[:19]}Z"
            overlap = ", or a few may repeat" if batch.lines and starts_at < self.cursor.stamp else ""
            await self._put(Note(f"The log of {self.label} {gap} may be missing{overlap}."))
        elif starts_at and not self.cursor.stamp and parse_time(starts_at) > self._earliest_rotation:
            gap = f"begins at {starts_at[:19]}Z. If the node has rotated it, earlier lines are missing"
            await self._put(Note(f"The log of {self.label} {gap}."))
        self.cursor = batch.cursor
        lines = without_frames(batch.lines)
        self.frames += frames_in(batch.lines)
        self.recent += truncate_lines(lines[-LAST_LINES:])
        notices = (FAILURE_NOTICE.search(line) for line in lines if line.endswith(" failed"))
        failed = {int(notice[1]): None for notice in notices if notice}
        self.failed_ranks |= failed
        await self._emit(lines, announces_failure=bool(failed))

    async def _emit(self, lines: list[str], announces_failure: bool = False) -> None:
        await self._put(Output(self.label, lines, self._key, self.cursor, announces_failure))


def _backoff(error: ApiError, failures: int) -> float:
    return error.retry_after + min(failures, 10) * random.uniform(0.2, 0.5) + 0.2
