"""Read from clusters on behalf of page requests.

All requests share one background thread, with one `ClusterReader` for each cluster. Viewers thus share
watches and recent responses, and a cluster that nobody is viewing costs nothing.
"""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from airflow_provider_konduktor._core.jobs.watch.namespace_cache import NamespaceCache
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor.exceptions import KonduktorError
from airflow_provider_konduktor.ui.targets import Target, settings_of

T = TypeVar("T")


class StillReading(KonduktorError):
    """The cluster has not answered yet."""


@dataclass
class _CacheEntry:
    """The newest attempt at a request, and the attempt before it."""

    attempt: asyncio.Future[Any]
    earlier: asyncio.Future[Any] | None = None
    finished_at: float = math.inf


class ClusterReader:
    """A connection to one cluster, used only on the reader thread.

    It closes the watches and drops the responses that no page has used lately, and finally closes itself.
    """

    def __init__(self, access: CredentialSource) -> None:
        self.cluster = Cluster(access)
        self.cluster.retry_timeout = timings.page_retry_timeout
        self._namespaces: dict[Hashable, NamespaceCache] = {}
        self._entries: dict[Hashable, _CacheEntry] = {}
        self._used_at: dict[Hashable, float] = {}
        self._closing = asyncio.create_task(self._close_when_idle(access))

    def touch(self, key: Hashable = None) -> None:
        self._used_at[key] = time.monotonic()

    def namespace_cache(self, namespace: str) -> NamespaceCache:
        self.touch(namespace)
        if namespace not in self._namespaces:
            self._namespaces[namespace] = NamespaceCache(self.cluster, namespace)
        return self._namespaces[namespace]

    async def cached(self, key: tuple[object, ...], seconds: float, fetch: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `fetch`, or raise its error, from a cache that lasts for `seconds`.

        If a refresh is slow, the previous result is used until the new one arrives.
        """
        self.touch(key)
        entry = self._entries.get(key)
        if entry is None or time.monotonic() > entry.finished_at + seconds:
            earlier = entry.attempt if entry else None
            entry = self._entries[key] = _CacheEntry(asyncio.ensure_future(fetch()), earlier)
            entry.attempt.add_done_callback(lambda _: setattr(entry, "finished_at", time.monotonic()))
        await asyncio.wait([entry.attempt], timeout=timings.page_timeout / 2 if entry.earlier else None)
        usable = entry.earlier if entry.earlier and not entry.attempt.done() else entry.attempt
        result: T = usable.result()
        return result

    async def _close_when_idle(self, access: CredentialSource) -> None:
        while self._used_at:
            key, oldest = min(self._used_at.items(), key=lambda item: item[1])
            if (left := oldest + timings.page_idle_timeout - time.monotonic()) > 0:
                await asyncio.sleep(left)
                continue
            del self._used_at[key]
            self._entries.pop(key, None)
            if cache := self._namespaces.pop(key, None):
                cache.close()
        del _readers[access]
        await self.cluster.close()


# A query receives the cluster's reader, the resolved namespace and the connection's settings.
Query = Callable[[ClusterReader, str, Settings], Awaitable[T]]
_readers: dict[CredentialSource, ClusterReader] = {}
# The API server's own event loop must stay free for the workers' heartbeats.
_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, name="konduktor-ui", daemon=True).start()


def query_all(
    targets: Iterable[Target], query: Query[T]
) -> tuple[dict[Target, T], dict[Target, BaseException]]:
    """Run a query for all targets concurrently, and return the results and the errors by target.

    An error for one target does not hide the jobs of another.
    """
    futures: dict[Target, Future[T]] = {}
    results: dict[Target, T] = {}
    errors: dict[Target, BaseException] = {}
    for target in targets:
        try:
            work = _run_query(target, settings_of(target.conn_id), query)
            futures[target] = asyncio.run_coroutine_threadsafe(work, _loop)
        except Exception as error:
            errors[target] = error
    wait(futures.values(), timings.page_timeout)
    for target, future in futures.items():
        if future.cancel():
            errors[target] = StillReading()
        elif failure := future.exception():
            errors[target] = failure
        else:
            results[target] = future.result()
    return results, errors


async def _run_query(target: Target, settings: Settings, query: Query[T]) -> T:
    if settings.access not in _readers:
        _readers[settings.access] = ClusterReader(settings.access)
    reader = _readers[settings.access]
    reader.touch()
    # A plugin that fetches credentials may take longer than a request waits.
    namespace = await asyncio.shield(settings.namespace_for(reader.cluster, target.namespace))
    return await query(reader, namespace, settings)
