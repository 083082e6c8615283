"""Tests many watches that start together, as on the first load of a page with many namespaces."""

import asyncio
from contextlib import ExitStack
from unittest.mock import Mock

from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.pool import Cluster


class SlowToAnswer(Cluster):
    def __init__(self):
        super().__init__(CredentialSource())
        self.unanswered = self.most_unanswered = 0
        self.opened = asyncio.Semaphore(0)

    async def answer(self):
        self.unanswered += 1
        self.most_unanswered = max(self.most_unanswered, self.unanswered)
        await asyncio.sleep(0)
        self.unanswered -= 1

    async def list(self, *arguments, **options):
        await self.answer()
        return [], "1"

    async def stream(self, *arguments, **options):
        await self.answer()
        self.opened.release()
        yield b""
        await asyncio.Future()


def test_few_watches_wait_for_the_api_server_at_once_and_all_are_opened():
    async def most_unanswered():
        cluster = SlowToAnswer()
        with ExitStack() as stack:
            for number in range(400):
                stack.enter_context(cluster.subscribe(WatchSpec.by_name("Pod"), f"n{number}", "a", Mock()))
            await asyncio.gather(*(cluster.opened.acquire() for _ in range(400)))
        await cluster.close()
        return cluster.most_unanswered

    assert asyncio.run(most_unanswered()) == 20
