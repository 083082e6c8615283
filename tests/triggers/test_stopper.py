"""Whether a trigger that Airflow takes away stops its job, at moments that real triggerers seldom meet."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from airflow.sdk.execution_time import comms, task_runner

from airflow_provider_konduktor import JobSetTrigger
from airflow_provider_konduktor._airflow.task_state import CLEARED, TIMED_OUT
from airflow_provider_konduktor._core.jobs.status.outcome import UNKNOWN, Failure, JobSummary, Outcome
from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.triggerer import saved_position, stop_handler
from airflow_provider_konduktor._runtime.triggerer.saved_position import delete_saved_position

TI = SimpleNamespace(id="try", dag_id="dag", run_id="run", task_id="task", map_index=-1, try_number=1)
LINE = Output("rank 0", ["line"], "log", Cursor("stamp", 1))
NEXT_TRY = SimpleNamespace(**vars(TI) | {"id": "next"})
LOST_SIGHT = Outcome(JobSummary("job", "space", "uid", UNKNOWN), Failure("ClusterError", "no answer"))


class Supervisor:
    """One XCom, and a task that waits for a worker."""

    value = None

    def __init__(self):
        self.asked = asyncio.Event()

    def send(self, message):
        if isinstance(message, comms.GetTaskStates):
            return comms.TaskStatesResult(task_states={"run": {"task": "scheduled"}})
        if isinstance(message, comms.SetXCom | comms.DeleteXCom):
            self.value = getattr(message, "value", None)
        return SimpleNamespace(value=self.value)

    async def asend(self, message):
        self.asked.set()
        await asyncio.sleep(0)
        return self.send(message)


@pytest.fixture
def supervisor(monkeypatch):
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", fake := Supervisor(), raising=False)
    monkeypatch.setattr(timings, "reassignment_pause", 0)
    new_trigger()._bookmark(TI).open_wait()
    return fake


@pytest.fixture(params=[CLEARED, TIMED_OUT])
def reason(request):
    return request.param


def new_trigger(follow=None):
    trigger = JobSetTrigger("job", "space", uid="uid", owns_job=True)
    trigger.task_instance, trigger._log = TI, Mock()
    trigger._follow = follow or (lambda saved: asyncio.Future())
    trigger._stopper.stop = AsyncMock(return_value={})
    return trigger


def start(trigger):
    return asyncio.ensure_future(anext(trigger.run()))


async def take_away(trigger, running, reason):
    """The reasons for which it then stops the job."""
    trigger.timeout_after = datetime(2000, 1, 1, tzinfo=UTC) if reason == TIMED_OUT else None
    running.cancel("taken away")
    with suppress(asyncio.CancelledError):
        await running
    await trigger.cleanup()
    return [call.args[0] for call in trigger._stopper.stop.call_args_list]


async def following():
    """A trigger that has claimed the bookmark."""
    claimed = asyncio.Future()
    trigger = new_trigger(lambda saved: claimed.set_result(saved) or asyncio.Future())
    running = start(trigger)
    return trigger, running, await claimed


@pytest.mark.parametrize("predecessor", [False, True], ids=["first", "successor"])
def test_a_trigger_that_has_yet_to_claim_its_bookmark_stops_the_job(supervisor, reason, predecessor):
    async def scenario():
        if predecessor:
            await new_trigger()._bookmark(TI).claim()
            supervisor.asked.clear()
        before, running = supervisor.value, start(trigger := new_trigger())
        await supervisor.asked.wait()
        return await take_away(trigger, running, reason), supervisor.value == before

    assert asyncio.run(scenario()) == ([reason], True)


def test_a_trigger_that_has_yet_to_claim_its_bookmark_acts_on_a_clear(supervisor, monkeypatch):
    monkeypatch.setattr(stop_handler, "wait_until_cleared", AsyncMock(side_effect=[None]))
    trigger = new_trigger()
    asyncio.run(trigger._stopper.when_cleared())
    trigger._stopper.stop.assert_awaited_once_with(CLEARED)


async def lose_sight():
    await start(new_trigger(AsyncMock(return_value=LOST_SIGHT)))


async def fail():
    with pytest.raises(ZeroDivisionError):
        await start(new_trigger(AsyncMock(side_effect=ZeroDivisionError)))


async def resume():
    delete_saved_position(TI)


async def defer_the_next_try():
    new_trigger()._bookmark(NEXT_TRY).open_wait()


@pytest.mark.parametrize("meanwhile", [lose_sight, fail, resume, defer_the_next_try])
def test_a_triggerer_that_stalled_leaves_a_job_that_is_for_the_next_try(supervisor, reason, meanwhile):
    async def scenario():
        trigger, running, _ = await following()
        await meanwhile()
        return await take_away(trigger, running, reason)

    assert asyncio.run(scenario()) == []


@pytest.mark.parametrize("step", ["start", "print"])
@pytest.mark.parametrize("meanwhile", [resume, defer_the_next_try])
def test_a_triggerer_that_wakes_does_not_open_a_wait_that_is_over(supervisor, monkeypatch, meanwhile, step):
    async def scenario():
        saved = new_trigger()._bookmark(TI)
        if step == "print":
            await saved.claim()
        await meanwhile()
        saved._confirmed_at -= 60
        # Airflow cancels the trigger in the time that it is given for that.
        monkeypatch.setattr(saved_position.asyncio, "sleep", cancelled_if_long)
        monkeypatch.setattr(timings, "reassignment_pause", 3)
        with pytest.raises(asyncio.CancelledError):
            await (saved.claim(opened=True) if step == "start" else saved.before_showing(LINE))
        return await saved.wait_is_open()

    async def cancelled_if_long(seconds):
        if seconds:
            raise asyncio.CancelledError

    assert asyncio.run(scenario()) is False
