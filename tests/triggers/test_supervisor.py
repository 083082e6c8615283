"""Tests the load that many triggers put on the supervisor, which does little in each loop iteration."""

import asyncio
import json
import socket
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import structlog
from airflow.sdk.execution_time import comms, task_runner

from airflow_provider_konduktor import JobSetTrigger
from airflow_provider_konduktor._airflow import supervisor
from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.monitor.events import Note, Output, Progress
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.reporting import BURST_LINES, log_event
from airflow_provider_konduktor._runtime.triggerer import saved_position, settings_cache
from airflow_provider_konduktor._runtime.triggerer.saved_position import SavedPosition
from tests.support.following import complete, unmanaged


class Supervisor:
    """Fakes the supervisor, with a real socket for logs. A write that would block the event loop raises."""

    def __init__(self, io, other_end):
        self.io, self._other_end = io, other_end
        self.asked, self.xcoms, self.written = Counter(), {}, b""
        self.open = self.most_open = 0
        self._turn = asyncio.Lock()

    def send(self, message):
        if isinstance(message, comms.SetXCom):
            self.xcoms[message.map_index] = message.value
        return comms.XComResult(key="", value=self.xcoms.get(getattr(message, "map_index", None)))

    async def asend(self, message):
        self.asked[type(message).__name__] += 1
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            async with self._turn:
                await asyncio.sleep(0)
                with suppress(BlockingIOError):
                    self.written += self._other_end.recv(supervisor.BYTES_PER_ITERATION)
                return self.send(message)
        finally:
            self.open -= 1

    def info(self, _, text):
        record = json.dumps({"event": text, "context": "x" * 300}).encode() + b"\n"
        assert self.io.send(record) == len(record)


@pytest.fixture
def fake(monkeypatch):
    io, other_end = socket.socketpair()
    with io, other_end:
        io.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, supervisor.SOCKET_BYTES // 2)  # Linux doubles it.
        for each in (io, other_end):
            each.setblocking(False)
        monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", made := Supervisor(io, other_end), raising=False)
        monkeypatch.setattr(
            supervisor, "structlog", Mock(structlog, get_config=lambda: {"logger_factory": made})
        )
        yield made


def ti(index):
    names = {"dag_id": "dag", "run_id": "run", "task_id": "task"}
    return SimpleNamespace(id=f"try-{index}", map_index=index, try_number=1, **names)


async def claimed(index):
    await (saved := SavedPosition(ti(index), "job", Mock())).claim()
    return saved


async def show(saved, log, event):
    await saved.before_showing(event)
    log_event(log, event)
    saved.shown(event)


@pytest.mark.parametrize("restarted", [False, True], ids=["new", "after a restart"])
def test_a_thousand_triggers_that_start_leave_the_supervisor_free_for_other_requests(
    fake, monkeypatch, restarted
):
    async def scenario():
        for _ in range(1 + restarted):
            await asyncio.gather(*map(claimed, range(1000)))

    monkeypatch.setattr(timings, "reassignment_pause", 0)
    asyncio.run(scenario())
    # A trigger that finds a previous holder reads again, once Airflow has had time to cancel it.
    assert fake.asked == {"GetXCom": 1000 + 2000 * restarted, "SetXCom": 1000 + 1000 * restarted}
    assert fake.most_open <= 2


@pytest.mark.sandbox  # This needs Linux, which reports how full a socket is.
def test_triggers_that_wait_for_their_lines_to_be_written_then_save_one_at_a_time(fake, monkeypatch):
    async def scenario():
        positions = await asyncio.gather(*map(claimed, range(30)))
        for saved in positions:
            fake.info("%s", "running")
            saved.shown(Progress("uid", 0, ("running",)))
        await asyncio.gather(*(saved._saver for saved in positions))

    monkeypatch.setattr(timings, "position_save_interval", 0)
    asyncio.run(scenario())
    assert [each["said"] for each in fake.xcoms.values()] == [["running"]] * 30
    assert fake.most_open <= 2


@pytest.mark.parametrize("meanwhile", [{"holder": "successor"}, None], ids=["taken over", "over"])
def test_a_trigger_that_stalls_in_the_request_queue_lets_airflow_cancel_it_before_it_claims(
    fake, monkeypatch, meanwhile
):
    async def fake_sleep(seconds):
        if not seconds:
            return
        pauses.append(seconds)
        if len(pauses) == 2:
            raise asyncio.CancelledError
        fake.xcoms[0] = meanwhile and fake.xcoms[0] | meanwhile

    asyncio.run(claimed(0))
    pauses = []
    monkeypatch.setattr(saved_position.asyncio, "sleep", fake_sleep)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(SavedPosition(ti(0), "job", Mock()).claim(saved_by_worker=True))
    assert fake.asked["SetXCom"] == 1


@pytest.mark.parametrize("event", [Progress("uid", 0, ()), Output("rank 0", [], "log", Cursor(done=True))])
def test_an_event_that_prints_nothing_takes_no_lock_and_makes_no_request(fake, event):
    async def scenario():
        saved = await claimed(0)
        saved._confirmed_at -= 3600
        fake.asked.clear()
        async with asyncio.timeout(60), saved._lock, supervisor.room_for_logs():
            await saved.before_showing(event)

    asyncio.run(scenario())
    assert not fake.asked


def test_a_reminder_makes_no_request(fake):
    async def scenario():
        saved = await claimed(0)
        saved._confirmed_at -= 3600
        fake.asked.clear()
        await show(saved, Mock(), Note("Still waiting.", is_reminder=True))
        return dict(fake.asked), saved._saver

    assert asyncio.run(scenario()) == ({}, None)


@pytest.mark.parametrize(("count", "length"), [(BURST_LINES - 1, 1300), (1500, 10)], ids=["singly", "joined"])
@pytest.mark.sandbox
@pytest.mark.parametrize("late", [False, True], ids=["soon", "after their leases"])
def test_triggers_that_all_print_heavily_never_fill_the_socket(fake, monkeypatch, count, length, late):
    monkeypatch.setattr(SavedPosition, "_lease_is_over", late)

    async def flood(index):
        saved = await claimed(index)
        for batch in range(3):
            await show(saved, fake, Output(str(index), ["y" * length] * count, "log", Cursor(str(batch))))
        await saved.close(save=True)

    async def scenario():
        await asyncio.gather(*map(flood, range(20)))

    asyncio.run(scenario())
    assert fake.written.count(b"] y") == 20 * 3 * count


@pytest.mark.sandbox
def test_a_trigger_whose_lines_are_written_does_not_wait_for_anothers(fake):
    async def scenario():
        logged_at = supervisor.time.monotonic()
        await supervisor.logs_written()
        fake.info("%s", "another's")
        await supervisor.logs_written(logged_at)
        before = fake.written
        await supervisor.logs_written(supervisor.time.monotonic())
        return before, b"another's" in fake.written

    assert asyncio.run(scenario()) == (b"", True)


def test_triggers_that_start_together_read_their_connection_once_and_a_later_one_reads_it_again(
    hook, kube, monkeypatch
):
    def make(ref):
        return JobSetTrigger(ref.name, ref.namespace, hook.konduktor_conn_id, uid=ref.uid)

    async def states(triggers):
        events = await asyncio.gather(*(anext(each.run()) for each in triggers))
        return {event.payload["state"] for event in events}

    monkeypatch.setattr(settings_cache, "aload_settings", load := Mock(wraps=settings_cache.aload_settings))
    ref = unmanaged(kube, "job")
    complete(kube, "job")
    assert (asyncio.run(states([make(ref) for _ in range(20)])), load.call_count) == ({"Completed"}, 1)
    assert (asyncio.run(states([make(ref)])), load.call_count) == ({"Completed"}, 2)
