"""One client and one set of watches for each source of credentials, however many waiters use it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.cluster.credentials import Access
from airflow_provider_konduktor.cluster.watch import SharedWatch


class Cluster(Client):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self.users = 0
        self._watches: dict[tuple[str, str, str], SharedWatch] = {}

    def watch(self, kind: str, namespace: str, label: str = "") -> SharedWatch:
        if (kind, namespace, label) not in self._watches:
            self._watches[kind, namespace, label] = SharedWatch(self, kind, namespace, label)
        return self._watches[kind, namespace, label]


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
