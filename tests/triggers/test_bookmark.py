"""Two triggerers and one XCom, in orders that real ones seldom meet."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor.cluster.logs import Cursor
from airflow_provider_konduktor.jobs.events import Output
from airflow_provider_konduktor.triggers import bookmark, supervisor
from airflow_provider_konduktor.triggers.bookmark import Displaced, SavedBookmark

TI = SimpleNamespace(id="try", dag_id="dag", run_id="run", task_id="task", map_index=-1)


@pytest.fixture
def xcom(monkeypatch):
    stored = SimpleNamespace(value=None)

    async def ask(message):
        stored.value = getattr(message, "value", None) or stored.value
        return stored

    monkeypatch.setattr(supervisor, "ask", ask)
    for name in ("SETTLE_SECONDS", "LEASE_SECONDS"):
        monkeypatch.setattr(bookmark, name, 0)
    return stored


async def showing(count):
    saved, line = SavedBookmark(TI, "job", Mock()), Output("rank 0", ["line"], "log", Cursor("stamp", count))
    await saved.claim()
    await saved.before_showing(line)
    saved.shown(line)
    return saved


def test_a_triggerer_that_was_displaced_and_then_shuts_down_leaves_its_successors_place(xcom):
    async def scenario():
        stalled, successor = await showing(1), await showing(2)
        await successor.close(save=True)
        with suppress(Displaced):
            await stalled.close(save=True)
        return await stalled.is_held(), await successor.is_held()

    assert asyncio.run(scenario()) == (False, True)
    assert (xcom.value["cursors"], xcom.value["exact"]) == ({"log": ["stamp", 2, False]}, True)
