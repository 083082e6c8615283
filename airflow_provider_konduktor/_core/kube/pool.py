"""One client and one set of watches for each source of credentials, however many waiters use it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.credentials import Credentials, CredentialSource
from airflow_provider_konduktor._core.kube.informer import EventHandler, Informer, WatchSpec


class Cluster(Client):
    """One that is not `shared` has one waiter, so the server is asked to send only what that waits for."""

    def __init__(
        self, access: CredentialSource, credentials: Credentials | None = None, shared: bool = True
    ) -> None:
        super().__init__(access, credentials)
        self.users = 0
        self._shared = shared
        self._watches: dict[tuple[WatchSpec, str], Informer] = {}

    def watch(self, spec: WatchSpec, namespace: str) -> Informer:
        if (spec, namespace) not in self._watches:
            self._watches[spec, namespace] = Informer(self, spec, namespace)
        return self._watches[spec, namespace]

    def subscribe(
        self, spec: WatchSpec, namespace: str, key: str, handler: EventHandler
    ) -> AbstractContextManager[None]:
        watch = self.watch(spec if self._shared else spec.narrowed(key), namespace)
        return watch.subscribe(key, handler)


_clusters: dict[tuple[asyncio.AbstractEventLoop, CredentialSource], Cluster] = {}


@asynccontextmanager
async def connect(access: CredentialSource) -> AsyncIterator[Cluster]:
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
async def connect_alone(
    access: CredentialSource, credentials: Credentials | None = None
) -> AsyncIterator[Cluster]:
    cluster = Cluster(access, credentials, shared=False)
    try:
        yield cluster
    finally:
        await cluster.close()
