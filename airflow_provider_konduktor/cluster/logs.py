"""Read a container's log in whole lines, and resume it where it stopped."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from airflow_provider_konduktor.cluster.client import Client, path_of

MAX_LINE_BYTES = 1 << 20
CUT_MARK = b" [the rest of this line was cut at 1 MiB]"
# A quiet job looks like a dead connection, so a silent stream is opened afresh.
SILENCE_SECONDS = 120
SECOND = len("2026-01-01T00:00:00")


@dataclass(frozen=True)
class LogSource:
    namespace: str
    pod: str
    container: str


class Cursor(NamedTuple):
    """The latest timestamp read, and how many lines of its second were."""

    stamp: str = ""
    lines: int = 0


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


class Resumer:
    """Drops the lines that come again because the API server drops the fraction from sinceTime."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self._repeats = cursor.lines

    def fresh(self, lines: list[bytes]) -> list[str]:
        latest, count = self.cursor
        texts = []
        for line in lines:
            # Last lines go into Airflow's database, and PostgreSQL refuses a NUL.
            whole = line.decode(errors="replace").replace("\0", "\ufffd")
            stamp, _, text = whole.partition(" ")
            if stamp[10:11] != "T" or not stamp[:4].isdigit():
                texts.append(whole)  # The kubelet's own complaints have no timestamp.
            elif self._repeats and stamp <= latest:
                self._repeats -= 1
            else:
                self._repeats = 0
                if stamp[:SECOND] > latest[:SECOND]:
                    count = 0
                count += stamp[:SECOND] >= latest[:SECOND]
                latest = max(latest, stamp)
                texts.append(text)
        self.cursor = Cursor(latest, count)
        return texts


async def read_log(
    client: Client,
    source: LogSource,
    cursor: Cursor,
    *,
    follow: bool = False,
    tail: int | None = None,
    ended: Callable[[], bool] = lambda: True,
) -> AsyncGenerator[tuple[list[str], Cursor], None]:
    """Batches of the lines after `cursor`, each with the cursor that follows it.

    A last line with no line feed counts only if the container has `ended`: more of it may yet come.
    """
    params = {"container": source.container, "timestamps": "true", "follow": str(follow).lower()}
    if cursor.stamp:
        params["sinceTime"] = cursor.stamp
    if tail is not None:
        params["tailLines"] = str(tail)
    path = path_of("Pod", source.namespace, source.pod) + "/log"
    splitter, resumer = LineSplitter(), Resumer(cursor)
    async with aclosing(client.stream(path, params, SILENCE_SECONDS)) as chunks:
        async for chunk in chunks:
            if lines := resumer.fresh(splitter.feed(chunk)):
                yield lines, resumer.cursor
    if ended() and (lines := resumer.fresh(splitter.flush())):
        yield lines, resumer.cursor
