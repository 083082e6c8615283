"""One client and one set of watches for each source of credentials, however many waiters use it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.credentials import Access, Credentials
from airflow_provider_konduktor._core.kube.informer import SharedWatch, Subject, Waiter


class Cluster(Client):
    """One that is not `shared` has one waiter, so the server is asked to send only what that waits for."""

    def __init__(self, access: Access, credentials: Credentials | None = None, shared: bool = True) -> None:
        super().__init__(access, credentials)
        self.users = 0
        self._shared = shared
        self._watches: dict[tuple[Subject, str], SharedWatch] = {}

    def watch(self, subject: Subject, namespace: str) -> SharedWatch:
        if (subject, namespace) not in self._watches:
            self._watches[subject, namespace] = SharedWatch(self, subject, namespace)
        return self._watches[subject, namespace]

    def subscribe(
        self, subject: Subject, namespace: str, key: str, waiter: Waiter
    ) -> AbstractContextManager[None]:
        watch = self.watch(subject if self._shared else subject.narrowed(key), namespace)
        return watch.subscribe(key, waiter)


_clusters: dict[tuple[asyncio.AbstractEventLoop, Access], Cluster] = {}


@asynccontextmanager
async def connect(access: Access) -> AsyncIterator[Cluster]:
    key = asyncio.get_running_loop(), access
    if key not in _clusters:
        _clusters[key] = Cluster(access)
    cluster = _clusters[key]
    cluster.users += 1
    try:
        yield cluster
    finally:
        cluster.users -= 1
        if not cluster.users:
            del _clusters[key]
            await cluster.close()


@asynccontextmanager
async def connect_alone(access: Access, credentials: Credentials | None = None) -> AsyncIterator[Cluster]:
    cluster = Cluster(access, credentials, shared=False)
    try:
        yield cluster
    finally:
        await cluster.close()
