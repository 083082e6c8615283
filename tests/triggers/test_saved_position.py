"""Tests two triggerers that share one log position, in orders of events that are rare in practice."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, call

import pytest

from airflow_provider_konduktor._airflow import supervisor
from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.triggerer import saved_position
from airflow_provider_konduktor._runtime.triggerer.saved_position import (
    HELD_UP_NOTICE,
    XCOM_KEY,
    LeaseLost,
    SavedPosition,
)
from tests.support.supervisor import FakeSupervisor

TI = SimpleNamespace(id="try", dag_id="dag", run_id="run", task_id="task", map_index=-1)
LINE = Output("rank 0", ["line"], "log", Cursor("stamp", 9))


@pytest.fixture
def xcom(monkeypatch):
    monkeypatch.setattr(timings, "reassignment_pause", 0)
    return FakeSupervisor(monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(saved_position, "time", clock)
    return clock


async def showing(count, log=None):
    saved, line = (
        SavedPosition(TI, "job", log or Mock()),
        Output("rank 0", ["line"], "log", Cursor("stamp", count)),
    )
    await saved.claim()
    await saved.before_showing(line)
    saved.shown(line)
    return saved


def test_a_triggerer_that_lost_its_lease_and_then_shuts_down_does_not_overwrite_its_successors_position(
    xcom, clock
):
    async def scenario():
        stalled = await showing(1)
        clock.now += 30
        successor = await showing(2)
        await successor.close(save=True)
        with suppress(LeaseLost):
            await stalled.close(save=True)
        return successor._holder

    assert asyncio.run(scenario()) == xcom.xcoms[XCOM_KEY, -1]["holder"]
    assert (xcom.xcoms[XCOM_KEY, -1]["cursors"], xcom.xcoms[XCOM_KEY, -1]["exact"]) == (
        {"log": ["stamp", 2, False]},
        True,
    )


def test_a_triggerer_that_stalls_between_lines_prints_no_more(xcom, clock):
    async def scenario():
        stalled = await showing(1)
        clock.now += 30
        await showing(2)
        await stalled.before_showing(LINE)

    with pytest.raises(LeaseLost):
        asyncio.run(scenario())


@pytest.mark.parametrize(("seconds", "notices"), [(1, []), (30, [call("%s", HELD_UP_NOTICE)])])
def test_a_triggerer_that_stalls_as_it_prints_says_that_lines_may_repeat(xcom, clock, seconds, notices):
    async def scenario():
        saved = await showing(1, log)
        await saved.before_showing(LINE)
        clock.now += seconds
        saved.shown(LINE)

    log = Mock()
    asyncio.run(scenario())
    assert log.info.call_args_list == notices


@pytest.mark.parametrize(
    "quiet", [timings.position_save_interval + 1, timings.position_lease + 1], ids=["save", "read"]
)
def test_a_triggerer_that_stalls_before_an_answer_lets_airflow_cancel_it_before_it_prints(
    xcom, clock, monkeypatch, quiet
):
    async def scenario():
        saved, task, answer = await showing(1), asyncio.current_task(), xcom.asend

        async def answer_after_a_stall(message):
            clock.now += 30
            task.get_loop().call_soon(task.cancel)
            return await answer(message)

        clock.now += quiet
        monkeypatch.setattr(xcom, "asend", answer_after_a_stall)
        monkeypatch.setattr(supervisor, "logs_written", AsyncMock())
        await saved.before_showing(LINE)
        printed.append(LINE)

    printed = []
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(scenario())
    assert printed == []
