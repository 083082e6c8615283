"""Read a container's log in whole lines, and resume it where it stopped."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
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
# Timestamps included. Little enough that printing one batch holds up nothing else.
BATCH_BYTES = 1 << 16
# A line that folds the log takes a record of its own, and so does what follows it.
FOLD_BYTES = BATCH_BYTES // 25
SECOND = len("2026-01-01T00:00:00")


@dataclass(frozen=True)
class LogSource:
    namespace: str
    pod: str
    container: str
    # The container has been restarted, and this is the log of the one before.
    previous: bool = False
    hidden: PodSecrets | None = None


class Cursor(NamedTuple):
    """The latest timestamp read, how many lines of its second were, and whether the log has ended."""

    stamp: str = ""
    lines: int = 0
    done: bool = False


class Batch(NamedTuple):
    """Lines, and the cursor that follows them.

    Attributes:
        unjoined_at: Set on a read's first batch if the log did not hold the cursor's own line, which
            may thus have been rotated away with others. The timestamp at which the log begins.
    """

    lines: list[str]
    cursor: Cursor
    unjoined_at: str | None = None


class LineSplitter:
    """Splits at line feeds alone, and never holds much more than one line's limit."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = (self._rest + chunk).split(b"\n")
        self._rest = _without_redrawn(rest)[: MAX_LINE_BYTES + 1]
        return [_cut(_without_redrawn(line).rstrip(b"\r")) for line in lines]

    def flush(self) -> list[bytes]:
        return self.feed(b"\n") if self._rest else []


def _without_redrawn(line: bytes) -> bytes:
    """Of a progress bar that redraws itself, keep what a terminal would show last."""
    if b"\r" not in line:
        return line
    stamp, _, text = line.partition(b" ")
    return stamp + b" " + text[text.rstrip(b"\r").rfind(b"\r") + 1 :]


def _cut(line: bytes) -> bytes:
    return line if len(line) <= MAX_LINE_BYTES else line[:MAX_LINE_BYTES] + CUT_MARK


def as_shown(text: str) -> str:
    """A line from elsewhere, as it would have come from its pod."""
    line = _cut(_without_redrawn(b" " + text.removesuffix("\n").encode(errors="replace")).rstrip(b"\r"))
    return line[1:].decode(errors="replace").replace("\0", "\ufffd")


class Resumer:
    """Drops the lines that come again because the API server drops the fraction from sinceTime.

    Attributes:
        joined: Whether the cursor's own line came again, so that none is missing before the fresh ones.
        first_stamp: That of the first fresh line.
        kubelet_error: What the kubelet itself said last, if no line of the container's came after it.
    """

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.joined = False
        self.first_stamp: str | None = None
        self.kubelet_error: str | None = None
        self._repeats = cursor.lines
        # Lines from before the cursor's own. They are repeats only if that one follows.
        self._maybe_repeats: list[tuple[str, str]] = []

    def fresh(self, lines: list[bytes]) -> list[str]:
        news: list[tuple[str, str]] = []
        for line in lines:
            # Last lines go into Airflow's database, and PostgreSQL refuses a NUL.
            whole = line.decode(errors="replace").replace("\0", "\ufffd")
            stamp, _, text = whole.partition(" ")
            # With no timestamp, it is that or the end of a long line that began before sinceTime.
            self.kubelet_error = None if _is_stamp(stamp) else whole[:500]
            if self.kubelet_error is not None:
                continue
            # The count misses the end of a line that a rotation split, which now comes as a line of its own.
            if news or self.first_stamp or stamp > self.cursor.stamp or (self.joined and self._repeats <= 0):
                news.append((stamp, text))
            else:
                self._repeats -= 1
                self.joined |= stamp == self.cursor.stamp
                self._maybe_repeats.append((stamp, text))
        if self.joined:
            self._maybe_repeats.clear()
        return self.rest() + self._advance(news) if news else []

    def rest(self) -> list[str]:
        """Those that were no repeats: a rotated log's new file can begin just before its old one ends."""
        if self._maybe_repeats:
            self.cursor = Cursor()
        maybe_repeats, self._maybe_repeats = self._maybe_repeats, []
        return self._advance(maybe_repeats)

    def check_end(self, pod: str) -> None:
        if self.kubelet_error:
            raise ApiError(f"The kubelet cannot give the log of {pod}: {self.kubelet_error}", 400)
        if self._maybe_repeats:
            # Only a plain read shows that the cursor's own line is not to come.
            raise ApiError(f"The stream of the log of {pod} ended early.")

    def _advance(self, lines: list[tuple[str, str]]) -> list[str]:
        latest, count, _ = self.cursor
        for stamp, _ in lines:
            if stamp[:SECOND] > latest[:SECOND]:
                count = 0
            count += stamp[:SECOND] >= latest[:SECOND]
            latest = max(latest, stamp)
            self.first_stamp = self.first_stamp or stamp
        self.cursor = Cursor(latest, count)
        return [text for _, text in lines]


def _in_batches(lines: list[bytes]) -> Iterator[list[bytes]]:
    first = size = 0
    for at, line in enumerate(lines):
        weight = len(line) + FOLD_BYTES * (b"Z ::" in line)
        if (size := size + weight) > BATCH_BYTES and at > first:
            yield lines[first:at]
            first, size = at, weight
    yield lines[first:]


def _is_stamp(text: str) -> bool:
    return text[10:11] == "T" and text[:4].isdigit()


def nanoseconds(stamp: str) -> int:
    """Of Unix time. A datetime holds only microseconds."""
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
    """The lines after `cursor`. An empty batch says that a plain read found none, and no join.

    A last line with no line feed counts only if the container has `ended`: more of it may yet come.
    """
    params = {"follow": str(follow).lower()} | ({"sinceTime": cursor.stamp} if cursor.stamp else {})
    if tail is not None:
        params["tailLines"] = str(tail)
    mask = await mask_for(client, source.hidden)
    splitter, resumer, first = LineSplitter(), Resumer(cursor), True

    def batches(found: Iterable[list[str]]) -> Iterator[Batch]:
        nonlocal first
        for lines in filter(None, found):
            unjoined, first = first and not resumer.joined, False
            yield Batch(list(map(mask, lines)), resumer.cursor, resumer.first_stamp if unjoined else None)

    async with aclosing(await _open(client, source, params)) as chunks:
        async for chunk in chunks:
            for batch in batches(map(resumer.fresh, _in_batches(splitter.feed(chunk)))):
                yield batch
                await asyncio.sleep(0)  # What is buffered comes with no wait, and would hold the loop.
            if follow and len(chunk) < BATCH_BYTES / 8:
                await asyncio.sleep(timings.log_batch_delay)
    rest = [line for line in splitter.flush() if ended() or not _is_stamp(line[:SECOND].decode("latin-1"))]
    last = resumer.fresh(rest)
    for batch in batches([last if follow or resumer.kubelet_error else last + resumer.rest()]):
        yield batch
    resumer.check_end(source.pod)
    if first and cursor.stamp and not (follow or resumer.joined):
        yield Batch([], cursor, cursor.stamp)


async def last_stamp(client: Client, source: LogSource) -> str | None:
    """When the container last wrote, even to a line that it has not ended. None if its log is empty."""
    async with aclosing(await _open(client, source, {"tailLines": "1", "limitBytes": "64"})) as chunks:
        text = b"".join([chunk async for chunk in chunks]).decode(errors="replace")
    if text and not _is_stamp(text):
        raise ApiError(f"The kubelet cannot give the log of {source.pod}: {text}", 400)
    return text.partition(" ")[0] or None


async def _open(client: Client, source: LogSource, params: dict[str, str]) -> AsyncGenerator[bytes, None]:
    path = await client.path("Pod", source.namespace, source.pod) + "/log"
    params = params | {"previous": str(source.previous).lower()}
    return client.stream(
        path, {"container": source.container, "timestamps": "true"} | params, timings.log_reopen_after
    )
