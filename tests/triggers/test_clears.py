"""Tests which deferred tasks count as cleared when Airflow returns two tasks' states under one key."""

import asyncio
from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time.comms import TaskStatesResult

from airflow_provider_konduktor._airflow import clear_poller
from tests.support.supervisor import FakeSupervisor


def cleared(monkeypatch, rows, waiting):
    """Poll once, and return whether each task in `waiting` counts as cleared.

    Each of `rows` is a task instance: a run, a task, a map index and a state. As in Airflow, the last row
    wins if two have the same key.
    """

    async def ask(question):
        states = {}
        for run, task, index, state in rows:
            if run in question.run_ids and task in question.task_ids and question.map_index in (None, index):
                states.setdefault(run, {})[task if index < 0 else f"{task}_{index}"] = state
        return TaskStatesResult(task_states=states)

    async def one_round():
        tis = [SimpleNamespace(dag_id="d", run_id=run, task_id=task, map_index=i) for run, task, i in waiting]
        await clear_poller._poll_batch("d", waiters := [(asyncio.Future(), ti) for ti in tis])
        return [future.done() for future, _ in waiters]

    monkeypatch.setattr(FakeSupervisor(monkeypatch), "asend", ask)
    return asyncio.run(one_round())


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("own", "namesake"), [("deferred", None), (None, "success")])
def test_a_mapped_task_is_judged_by_its_own_state(monkeypatch, order, own, namesake):
    rows = [("A", "train", 0, own), ("A", "train_0", -1, namesake), ("B", "train_0", -1, "deferred")]
    waiting = [("A", "train", 0), ("B", "train_0", -1)]
    assert cleared(monkeypatch, rows[::order], waiting) == [own is None, False]
