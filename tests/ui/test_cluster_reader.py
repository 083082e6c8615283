"""Tests the cache and the watches that the pages share."""

import asyncio
from concurrent.futures import Future

import pytest

from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.ui import cluster_reader
from airflow_provider_konduktor.ui.targets import Target
from sandbox.waiting import wait_until


@pytest.fixture
def place(connection, proxy, kube):
    return Target(connection(kube_config_secret=proxy.config, namespace=kube.namespace))


def test_the_cached_result_is_used_while_a_refresh_is_slow(place):
    asked, slow = [], Future()

    async def ask():
        asked.append(1)
        return "first" if len(asked) == 1 else await asyncio.wrap_future(slow)

    def query():
        return cluster_reader.query_all([place], lambda line, *_: line.cached(("key",), 0, ask))

    wait_until(lambda: query()[0], "the first answer")
    assert [query() for _ in range(2)] == [({place: "first"}, {})] * 2
    assert len(asked) == 2
    slow.set_result("second")
    wait_until(lambda: query()[0] == {place: "second"}, "the slow answer")


def test_a_namespace_is_watched_only_while_a_page_reads_it(place, proxy, kube, monkeypatch):
    def query_something_else():
        cluster_reader.query_all([place], lambda *_: asyncio.sleep(0))
        return not proxy.watches()

    def query():
        cluster_reader.query_all(
            [place], lambda line, namespace, _: line.namespace_cache(namespace).snapshot()
        )
        return proxy.watches()

    monkeypatch.setattr(timings, "page_idle_timeout", 3)
    wait_until(query, "a watch")
    wait_until(query_something_else, "the watches to end")
