"""Tests whether a trigger that Airflow cancels stops its job, at moments that are rare in practice."""

import asyncio
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from unittest.mock import AsyncMock, Mock

import pytest

from airflow_provider_konduktor import ClusterError, JobSetTrigger
from airflow_provider_konduktor._airflow.task_state import CLEARED, TIMED_OUT
from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor._runtime.triggerer import stop_handler
from airflow_provider_konduktor._runtime.triggerer.job_trigger_run import JobTriggerRun
from airflow_provider_konduktor._runtime.triggerer.saved_position import XCOM_KEY, SavedPosition
from airflow_provider_konduktor._runtime.triggerer.wait_marker import WAIT_KEY, WaitMarker
from tests.support.supervisor import FakeSupervisor, task_instance

TI, SUBJECT = task_instance(), "space/job"
LINE = Output("rank 0", ["line"], "log", Cursor("stamp", 1))


@pytest.fixture
def supervisor(monkeypatch):
    """Return a fake supervisor in the state after a worker has deferred. No cluster is contacted."""

    @asynccontextmanager
    async def connect(_run, _address):
        yield None, Settings()

    fake = FakeSupervisor(monkeypatch)
    monkeypatch.setattr(timings, "reassignment_pause", 0)
    monkeypatch.setattr(JobTriggerRun, "_connect", connect)
    new_trigger().begin_wait(TI, None)
    return fake


@pytest.fixture(params=[CLEARED, TIMED_OUT])
def reason(request):
    return request.param


def new_trigger(follow=None):
    """Return a trigger that runs `follow` instead of following its job, and adds stop reasons to `stops`."""

    async def stop(_cluster, _namespace, reason):
        trigger.stops.append(reason)
        trigger.has_stopped.set()
        return {}

    trigger = JobSetTrigger("job", "space", uid="uid", owns_job=True)
    trigger.task_instance, trigger._log, trigger.stops, trigger.has_stopped = TI, Mock(), [], asyncio.Event()
    run = trigger._new_run()
    run._monitor, run._print_events, run._stop = Mock(), follow or (lambda *_: asyncio.Future()), stop
    trigger._new_run = lambda: run
    return trigger


def start(trigger):
    return asyncio.ensure_future(anext(trigger.run()))


async def cancel_trigger(trigger, running, reason):
    """Cancel the trigger as Airflow does, and return the reasons for which it then stops its job."""
    trigger.timeout_after = datetime(2000, 1, 1, tzinfo=UTC) if reason == TIMED_OUT else None
    running.cancel("taken away")
    with suppress(asyncio.CancelledError):
        await running
    await trigger.cleanup()
    return trigger.stops


async def following():
    """Return a trigger that has claimed the log position and is following its job, and its task."""
    claimed = asyncio.Event()
    trigger = new_trigger(lambda *_: claimed.set() or asyncio.Future())
    running = start(trigger)
    await claimed.wait()
    return trigger, running


@pytest.mark.parametrize("predecessor", [False, True], ids=["first", "successor"])
def test_a_trigger_that_has_yet_to_claim_its_position_stops_the_job(supervisor, reason, predecessor):
    async def scenario():
        if predecessor:
            await SavedPosition(TI, SUBJECT, Mock()).claim()
            supervisor.asked.clear()
        before = dict(supervisor.xcoms)
        running = start(trigger := new_trigger())
        await supervisor.asked.wait()
        assert await cancel_trigger(trigger, running, reason) == [reason]
        assert supervisor.xcoms == before

    asyncio.run(scenario())


async def stops_after_a_clear(monkeypatch):
    monkeypatch.setattr(stop_handler, "wait_until_cleared", AsyncMock())
    running = start(trigger := new_trigger())
    async with asyncio.timeout(60):
        await trigger.has_stopped.wait()
    running.cancel()
    return trigger.stops


def test_a_trigger_that_has_yet_to_claim_its_position_acts_on_a_clear(supervisor, monkeypatch):
    monkeypatch.setattr(SavedPosition, "claim", lambda *_, **__: asyncio.Future())
    assert asyncio.run(stops_after_a_clear(monkeypatch)) == [CLEARED]


def test_the_job_is_stopped_although_the_log_position_cannot_be_saved(supervisor, reason):
    async def scenario():
        return await cancel_trigger(*await following(), reason)

    del supervisor.xcoms[XCOM_KEY, -1]
    supervisor.fails = lambda message: getattr(message, "key", None) == XCOM_KEY
    assert asyncio.run(scenario()) == [reason]


def test_a_clear_is_acted_on_once_airflow_answers_again(supervisor, monkeypatch):
    def fails(message):
        return getattr(message, "key", None) == WAIT_KEY and next(failures, False)

    failures = iter([True, False, True, True])
    supervisor.fails = fails
    monkeypatch.setattr(timings, "clear_poll_interval", 0)
    assert asyncio.run(stops_after_a_clear(monkeypatch)) == [CLEARED]
    assert next(failures, "all were used") == "all were used"


def test_a_clear_stops_a_job_that_the_released_version_deferred(supervisor, monkeypatch):
    released = {"uid": None, "attempt": None, "said": [], "cursors": {}, "of": f"try/{SUBJECT}"}
    released |= {"holder": None, "exact": True, "ended": False, "verdict": None}
    supervisor.xcoms = {(XCOM_KEY, -1): released}
    assert asyncio.run(stops_after_a_clear(monkeypatch)) == [CLEARED]


@pytest.mark.parametrize("unanswered", ["GetTaskStates", "GetXCom"])
def test_a_trigger_says_so_if_it_cannot_learn_whether_to_stop_the_job(supervisor, unanswered):
    async def scenario():
        trigger, running = await following()
        supervisor.fails = lambda message: type(message).__name__ == unanswered
        assert await cancel_trigger(trigger, running, CLEARED) == []
        return trigger.log.error.call_args.args

    text, *values = asyncio.run(scenario())
    assert text % tuple(values) == "job may still run: Airflow did not tell the task's state. no answer"


async def lose_the_cluster():
    await start(new_trigger(AsyncMock(side_effect=ClusterError("no answer"))))


async def crash():
    with pytest.raises(ZeroDivisionError):
        await start(new_trigger(AsyncMock(side_effect=ZeroDivisionError)))


async def resume():
    JobSetTrigger.end_wait(TI)


async def defer_the_next_try():
    new_trigger().begin_wait(task_instance("next"), None)


@pytest.mark.parametrize("meanwhile", [lose_the_cluster, crash, resume, defer_the_next_try])
def test_a_triggerer_that_stalled_leaves_a_job_that_is_for_the_next_try(supervisor, reason, meanwhile):
    async def scenario():
        trigger, running = await following()
        await meanwhile()
        return await cancel_trigger(trigger, running, reason)

    assert asyncio.run(scenario()) == []


@pytest.mark.parametrize("step", ["open", "claim", "print"])
@pytest.mark.parametrize("meanwhile", [resume, defer_the_next_try])
def test_a_triggerer_that_wakes_writes_nothing_for_a_wait_that_is_over(
    supervisor, monkeypatch, meanwhile, step
):
    async def scenario():
        saved = SavedPosition(TI, SUBJECT, Mock())
        if step == "print":
            await saved.claim()
        await meanwhile()
        before = dict(supervisor.xcoms)
        saved._confirmed_at -= 60
        # Airflow cancels the trigger during the pause that the trigger makes for that purpose.
        monkeypatch.setattr(asyncio, "sleep", cancelled_if_long)
        monkeypatch.setattr(timings, "reassignment_pause", 3)
        steps = {
            "open": WaitMarker(TI, SUBJECT).open_if_missing,
            "claim": lambda: saved.claim(saved_by_worker=True),
            "print": lambda: saved.before_showing(LINE),
        }
        with pytest.raises(asyncio.CancelledError):
            await steps[step]()
        assert supervisor.xcoms == before

    async def cancelled_if_long(seconds):
        if seconds:
            raise asyncio.CancelledError

    asyncio.run(scenario())
