"""What is asked of an object store, and how several requests run at once."""

import os
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.timings import timings

# Each may hold a part of 16 MiB in memory, and Google's client copies it.
MAX_AT_ONCE = 4
# A file, a connection, and what a large transfer opens for itself.
FILES_FOR_EACH = 8


class Log(Protocol):
    def info(self, text: str, /, *arguments: Any) -> Any: ...


class Store(Protocol):
    """Each method raises StorageError, and may be called from any thread."""

    def written_at(self, url: BucketUrl) -> datetime | None:
        """Return when an object was written, or None if there is none or we may not ask."""

    def renew(self, url: BucketUrl) -> None:
        """Copy an object onto itself within the store, so that its age starts again."""

    def list(self, url: BucketUrl) -> Iterator[tuple[str, int]]:
        """The key and size of each object under a prefix."""

    def put(self, url: BucketUrl, data: bytes) -> None: ...

    def upload(self, path: Path, url: BucketUrl) -> None: ...

    def download(self, url: BucketUrl, path: Path) -> None: ...


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:,.0f} {unit}"
        size /= 1024
    return f"{size:,.1f} GiB"


def at_once() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return MAX_AT_ONCE
    return max(1, min(MAX_AT_ONCE, (limit - len(os.listdir("/dev/fd"))) // FILES_FOR_EACH))  # noqa: PTH208


class Transfers:
    """Runs steps side by side, and draws the next only when there is room for it.

    Args:
        check: Called often on the calling thread. What it raises ends the transfers.
    """

    def __init__(self, log: Log, check: Callable[[], object] = lambda: None) -> None:
        self._log = log
        self._check = check

    def run(self, what: str, total: int, steps: Iterable[Callable[[], int]]) -> None:
        """Each step returns how many of the `total` bytes it has dealt with."""
        room, done, said_at = at_once(), 0, time.monotonic()
        running: set[Future[int]] = set()

        def wait_until_below(count: int) -> None:
            nonlocal running, done, said_at
            while len(running) >= count:
                self._check()
                ended, running = wait(running, timeout=0.5, return_when=FIRST_COMPLETED)
                done += sum(each.result() for each in ended)
                if time.monotonic() - said_at >= timings.transfer_progress_interval:
                    self._log.info("%s: %s of %s.", what, size_text(min(done, total)), size_text(total))
                    said_at = time.monotonic()

        pool = ThreadPoolExecutor(room)
        try:
            for step in steps:
                running.add(pool.submit(step))
                wait_until_below(room)
            wait_until_below(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
