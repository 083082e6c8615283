"""This module defines the interface of an object store, and runs several transfers at once."""

import os
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from datetime import datetime
from pathlib import Path
from typing import Protocol

from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.timings import timings

# Each transfer may hold a part of 16 MiB in memory, and Google's client makes a copy of it.
MAX_CONCURRENCY = 4
# A transfer needs descriptors for its file, its connection, and whatever a multipart transfer opens.
FDS_PER_TRANSFER = 8


class Store(Protocol):
    """An object store, whose methods raise StorageError and may be called from any thread."""

    def written_at(self, url: BucketUrl) -> datetime | None:
        """Return when an object was written, or None if it is missing or we lack permission to check."""

    def renew(self, url: BucketUrl) -> None:
        """Copy an object onto itself within the store, so that its age starts again."""

    def list(self, url: BucketUrl) -> Iterator[tuple[str, int]]:
        """Yield the key and the size of each object under a prefix."""

    def put(self, url: BucketUrl, data: bytes) -> None: ...

    def upload(self, path: Path, url: BucketUrl) -> None: ...

    def download(self, url: BucketUrl, path: Path) -> None: ...


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:,.0f} {unit}"
        size /= 1024
    return f"{size:,.1f} GiB"


def _concurrency() -> int:
    """Return how many transfers may run at once within the limit on open files."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return MAX_CONCURRENCY
    return max(1, min(MAX_CONCURRENCY, (limit - len(os.listdir("/dev/fd"))) // FDS_PER_TRANSFER))  # noqa: PTH208


class Transfers:
    """This class runs transfers in threads, and logs their progress.

    It takes the next step from its iterable only when a thread is free, which bounds the memory in use.

    Args:
        check: Called often on the calling thread. If it raises, the transfers stop.
    """

    def __init__(self, log: Logger, check: Callable[[], object] = lambda: None) -> None:
        self._log = log
        self._check = check

    def run(self, label: str, total: int, steps: Iterable[Callable[[], int]]) -> None:
        """Run the steps, each of which returns how many of the `total` bytes it has handled."""
        workers = _concurrency()
        done = 0
        logged_at = time.monotonic()
        running: set[Future[int]] = set()

        def wait_until_below(count: int) -> None:
            nonlocal running, done, logged_at
            while len(running) >= count:
                self._check()
                ended, running = wait(running, timeout=0.5, return_when=FIRST_COMPLETED)
                done += sum(each.result() for each in ended)
                if time.monotonic() - logged_at >= timings.transfer_progress_interval:
                    self._log.info("%s: %s of %s.", label, format_size(min(done, total)), format_size(total))
                    logged_at = time.monotonic()

        pool = ThreadPoolExecutor(workers)
        try:
            for step in steps:
                running.add(pool.submit(step))
                wait_until_below(workers)
            wait_until_below(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
