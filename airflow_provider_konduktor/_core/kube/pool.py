"""Share one client and one set of informers among everything that uses the same credentials."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.credentials import Credentials, CredentialSource
from airflow_provider_konduktor._core.kube.informer import EventHandler, Informer, WatchSpec


class Cluster(Client):
    """A client with informers.

    A cluster that is not `shared` serves a single wait, so its informers ask only for that wait's objects.
    """

    def __init__(
        self, source: CredentialSource, credentials: Credentials | None = None, shared: bool = True
    ) -> None:
        super().__init__(source, credentials)
        self.users = 0
        self._shared = shared
        self._informers: dict[tuple[WatchSpec, str], Informer] = {}

    def watch(self, spec: WatchSpec, namespace: str) -> Informer:
        """Return the informer for this spec and namespace. It runs only while it has subscribers."""
        if (spec, namespace) not in self._informers:
            self._informers[spec, namespace] = Informer(self, spec, namespace)
        return self._informers[spec, namespace]

    def subscribe(
        self, spec: WatchSpec, namespace: str, key: str, handler: EventHandler
    ) -> AbstractContextManager[None]:
        return self.watch(spec if self._shared else spec.narrowed(key), namespace).subscribe(key, handler)


_clusters: dict[tuple[asyncio.AbstractEventLoop, CredentialSource], Cluster] = {}


@asynccontextmanager
async def connect(source: CredentialSource) -> AsyncIterator[Cluster]:
    """Yield this event loop's shared cluster for the credentials, and close it when its last user leaves."""
    key = asyncio.get_running_loop(), source
    if key not in _clusters:
        _clusters[key] = Cluster(source)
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
async def connect_unshared(
    source: CredentialSource, credentials: Credentials | None = None
) -> AsyncIterator[Cluster]:
    """Yield a cluster that nothing else uses, and close it afterwards."""
    cluster = Cluster(source, credentials, shared=False)
    try:
        yield cluster
    finally:
        await cluster.close()
