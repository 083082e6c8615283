"""Read a container's log as whole lines, and resume it without losing or repeating any.

The log API can resume only from a time, and it drops the fraction of a second from sinceTime. A `Cursor`
therefore also counts the lines of its second, and `Resumer` skips them when they arrive again. If the
cursor's own line does not arrive again, the kubelet has rotated the log, and lines may be missing.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.timings import timings

MAX_LINE_BYTES = 1 << 20
CUT_MARK = b" [the rest of this line was cut at 1 MiB]"
# This includes timestamps. A batch is small so that printing it does not block the event loop for long.
BATCH_BYTES = 1 << 16
# A line such as ::group:: needs its own log record, and so do the lines after it, so it counts for more.
FOLD_BYTES = BATCH_BYTES // 25
SECOND_WIDTH = len("2026-01-01T00:00:00")


@dataclass(frozen=True)
class LogSource:
    """Identifies one container's log.

    Attributes:
        previous: Whether to read the log from before the container's last restart.
        secrets: The values to mask in the log.
    """

    namespace: str
    pod: str
    container: str
    previous: bool = False
    secrets: PodSecrets | None = None


class Cursor(NamedTuple):
    """A position in a log.

    Attributes:
        stamp: The latest timestamp that was read.
        lines: How many lines of that timestamp's second were read.
        done: Whether the log has been read to its end.
    """

    stamp: str = ""
    lines: int = 0
    done: bool = False


class Batch(NamedTuple):
    """Some lines of a log, and the cursor after them.

    Attributes:
        log_starts_at: The timestamp at which the log begins. It is set only on a read's first batch, and only
            if the log lacks the cursor's own line, so that earlier lines may have been rotated away.
    """

    lines: list[str]
    cursor: Cursor
    log_starts_at: str | None = None


class LineSplitter:
    """Splits chunks at line feeds only, and never buffers much more than MAX_LINE_BYTES."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, unfinished = (self._unfinished + chunk).split(b"\n")
        self._unfinished = _last_redraw(unfinished)[: MAX_LINE_BYTES + 1]
        return [_clean(line) for line in lines]

    def flush(self) -> list[bytes]:
        return self.feed(b"\n") if self._unfinished else []


def _last_redraw(line: bytes) -> bytes:
    """Return the line as a terminal would finally show it, since progress bars redraw themselves with CR."""
    if b"\r" not in line:
        return line
    stamp, _, text = line.partition(b" ")
    return stamp + b" " + text[text.rstrip(b"\r").rfind(b"\r") + 1 :]


def _clean(line: bytes) -> bytes:
    line = _last_redraw(line).rstrip(b"\r")
    return line if len(line) <= MAX_LINE_BYTES else line[:MAX_LINE_BYTES] + CUT_MARK


def _decode(line: bytes) -> str:
    # A job's last lines go into Airflow's database, and PostgreSQL rejects a NUL.
    return line.decode(errors="replace").replace("\0", "\ufffd")


def clean_stored_line(text: str) -> str:
    """Return a line from a log store as it would look if it had been read from its pod."""
    # The space stands for the timestamp that begins each of a pod's lines.
    return _decode(_clean(b" " + text.removesuffix("\n").encode(errors="replace"))[1:])


class Resumer:
    """Drops the lines that arrive again because the API server drops the fraction from sinceTime.

    Attributes:
        saw_cursor_line: Whether the cursor's own line arrived again, which proves that no line is missing.
        first_stamp: The timestamp of the first new line.
        kubelet_error: The kubelet's own message, if no line of the container's has followed it.
    """

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.saw_cursor_line = False
        self.first_stamp: str | None = None
        self.kubelet_error: str | None = None
        self._expected_repeats = cursor.lines
        # Lines older than the cursor are held back. They are repeats only if the cursor's own line follows.
        self._held: list[tuple[str, str]] = []

    def new_lines(self, lines: list[bytes]) -> list[str]:
        """Return the text of the lines that were not read before, and advance the cursor."""
        new: list[tuple[str, str]] = []
        for line in lines:
            whole = _decode(line)
            stamp, _, text = whole.partition(" ")
            # A line with no timestamp is the kubelet's, or the end of a long line from before sinceTime.
            self.kubelet_error = None if _is_stamp(stamp) else whole[:500]
            if self.kubelet_error is not None:
                continue
            # The timestamp is checked as well as the count, because the count misses the end of a line that
            # a rotation split. That end arrives as a line of its own.
            past_repeats = self.saw_cursor_line and self._expected_repeats <= 0
            if new or self.first_stamp or stamp > self.cursor.stamp or past_repeats:
                new.append((stamp, text))
            else:
                self._expected_repeats -= 1
                self.saw_cursor_line |= stamp == self.cursor.stamp
                self._held.append((stamp, text))
        if self.saw_cursor_line:
            self._held.clear()
        return self.flush() + self._advance(new) if new else []

    def flush(self) -> list[str]:
        """Return the held lines, which have turned out not to be repeats.

        After a rotation, the timestamps of the new file can begin just before those of the old file end.
        """
        if self._held:
            self.cursor = Cursor()
        held, self._held = self._held, []
        return self._advance(held)

    def check_end(self, pod: str) -> None:
        """Raise ApiError if the response ended with the kubelet's error, or while lines were still held."""
        if self.kubelet_error:
            raise ApiError(f"The kubelet cannot give the log of {pod}: {self.kubelet_error}", 400)
        if self._held:
            # Only a read without `follow` can prove that the cursor's own line will not arrive.
            raise ApiError(f"The stream of the log of {pod} ended early.")

    def _advance(self, lines: list[tuple[str, str]]) -> list[str]:
        latest, count, _ = self.cursor
        for stamp, _ in lines:
            if stamp[:SECOND_WIDTH] > latest[:SECOND_WIDTH]:
                count = 0
            if stamp[:SECOND_WIDTH] >= latest[:SECOND_WIDTH]:
                count += 1
            latest = max(latest, stamp)
            self.first_stamp = self.first_stamp or stamp
        self.cursor = Cursor(latest, count)
        return [text for _, text in lines]


def _split_batches(lines: list[bytes]) -> Iterator[list[bytes]]:
    first = size = 0
    for index, line in enumerate(lines):
        weight = len(line) + (FOLD_BYTES if b"Z ::" in line else 0)
        size += weight
        if size > BATCH_BYTES and index > first:
            yield lines[first:index]
            first, size = index, weight
    yield lines[first:]


def _is_stamp(text: str) -> bool:
    return text[10:11] == "T" and text[:4].isdigit()


def nanoseconds(stamp: str) -> int:
    """Return a timestamp as Unix time in nanoseconds, which is more precision than a datetime holds."""
    fraction = re.search(r"\.(\d{1,9})", stamp)
    whole = datetime.fromisoformat(stamp).replace(microsecond=0).timestamp()
    return int(whole) * 10**9 + int(fraction[1].ljust(9, "0") if fraction else 0)


async def read_log(
    client: Client,
    source: LogSource,
    cursor: Cursor,
    *,
    follow: bool = False,
    tail: int | None = None,
    ended: Callable[[], bool] = lambda: True,
) -> AsyncGenerator[Batch, None]:
    """Yield the masked lines after `cursor`, in batches.

    An empty batch means that a read without `follow` found neither new lines nor the cursor's own line.
    A last line with no line feed is yielded only if the container has `ended`, because more of it may come.
    """
    params = {"follow": str(follow).lower()} | ({"sinceTime": cursor.stamp} if cursor.stamp else {})
    if tail is not None:
        params["tailLines"] = str(tail)
    mask = await mask_for(client, source.secrets)
    splitter, resumer = LineSplitter(), Resumer(cursor)
    is_first = True

    def make_batch(lines: list[str]) -> Batch:
        nonlocal is_first
        log_starts_at = resumer.first_stamp if is_first and not resumer.saw_cursor_line else None
        is_first = False
        return Batch(list(map(mask, lines)), resumer.cursor, log_starts_at)

    async with aclosing(await _open(client, source, params)) as chunks:
        async for chunk in chunks:
            for raw_lines in _split_batches(splitter.feed(chunk)):
                if lines := resumer.new_lines(raw_lines):
                    yield make_batch(lines)
                    await asyncio.sleep(0)  # Buffered data needs no wait, so it would block the event loop.
            if follow and len(chunk) < BATCH_BYTES / 8:
                await asyncio.sleep(timings.log_batch_delay)
    last = [raw for raw in splitter.flush() if ended() or not _is_stamp(raw[:SECOND_WIDTH].decode("latin-1"))]
    lines = resumer.new_lines(last)
    if not (follow or resumer.kubelet_error):
        lines += resumer.flush()
    if lines:
        yield make_batch(lines)
    resumer.check_end(source.pod)
    if is_first and cursor.stamp and not (follow or resumer.saw_cursor_line):
        yield Batch([], cursor, cursor.stamp)


async def last_stamp(client: Client, source: LogSource) -> str | None:
    """Return when the container last wrote, even to an unfinished line, or None if its log is empty."""
    chunks = await _open(client, source, {"tailLines": "1", "limitBytes": "64"})
    text = b"".join([chunk async for chunk in chunks]).decode(errors="replace")
    if text and not _is_stamp(text):
        raise ApiError(f"The kubelet cannot give the log of {source.pod}: {text}", 400)
    return text.partition(" ")[0] or None


async def _open(client: Client, source: LogSource, params: dict[str, str]) -> AsyncGenerator[bytes, None]:
    path = await client.path("Pod", source.namespace, source.pod) + "/log"
    common = {"container": source.container, "timestamps": "true", "previous": str(source.previous).lower()}
    return client.stream(path, common | params, timings.log_reopen_after)
