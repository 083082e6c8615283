"""One client and one set of watches for each source of credentials, however many waiters use it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.cluster.credentials import Access
from airflow_provider_konduktor.cluster.watch import SharedWatch, Subject


class Cluster(Client):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self.users = 0
        self._watches: dict[tuple[Subject, str], SharedWatch] = {}

    def watch(self, subject: Subject, namespace: str) -> SharedWatch:
        if (subject, namespace) not in self._watches:
            self._watches[subject, namespace] = SharedWatch(self, subject, namespace)
        return self._watches[subject, namespace]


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
