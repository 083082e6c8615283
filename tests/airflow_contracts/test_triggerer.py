"""Tests what `_airflow` assumes about a triggerer, against the installed Airflow's own classes."""

import asyncio
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from typing import ClassVar
from unittest.mock import Mock

import pytest
from airflow.executors.workloads import RunTrigger
from airflow.jobs.triggerer_job_runner import (
    ToTriggerSupervisor,
    TriggerLoggingFactory,
    TriggerRunner,
    TriggerRunnerSupervisor,
)
from airflow.models.trigger import Trigger
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.supervisor import make_buffered_socket_reader
from airflow.triggers.base import BaseTrigger
from airflow.triggers.shared_stream import SharedStreamManager
from pydantic import TypeAdapter

from airflow_provider_konduktor._airflow import cancellation, supervisor
from airflow_provider_konduktor._airflow.assets import AcknowledgedTrigger
from tests.support.supervisor import task_instance


def test_the_supervisor_reads_as_many_log_bytes_per_iteration_as_we_assume():
    def lines():
        while True:
            yield

    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(bytes(3 * supervisor.BYTES_PER_ITERATION))
        read, _ = make_buffered_socket_reader(lines(), on_close=Mock())
        read(theirs)
        assert len(theirs.recv(1 << 20)) == 2 * supervisor.BYTES_PER_ITERATION


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells how much of a socket is unread.")
def test_the_backlog_of_the_log_socket_can_be_measured():
    script = """
import socket, structlog
from airflow.sdk.execution_time.supervisor import _configure_logs_over_json_channel
from airflow_provider_konduktor._airflow.supervisor import unread_log_bytes
ours, theirs = socket.socketpair()
_configure_logs_over_json_channel(ours.detach())
structlog.get_logger("task").warning("x" * 5000)
assert unread_log_bytes() >= 5000, unread_log_bytes()
theirs.recv(1 << 20)
assert unread_log_bytes() == 0, unread_log_bytes()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_supervisor_answers_our_ping_and_asks_the_api_server_nothing(monkeypatch):
    async def asend(message):
        received = TypeAdapter(ToTriggerSupervisor).validate_python(message.model_dump())
        TriggerRunnerSupervisor._handle_request(process, received, Mock(), req_id=7)

    process = Mock()
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", Mock(asend=asend), raising=False)
    asyncio.run(supervisor._SupervisorPing._send())
    process.send_msg.assert_called_once_with(None, request_id=7, error=None)
    assert process.client.mock_calls == []


def test_a_trigger_that_comes_back_to_a_triggerer_has_its_log_file_erased(tmp_path):
    """When this fails, `log_truncation` and its notice can be deleted."""
    file = tmp_path / "attempt=1.log.trigger.1.log"
    for line in ("first", "second"):
        factory = TriggerLoggingFactory(log_path=str(file), ti=task_instance())
        factory([lambda _, __, event: event["event"].encode()]).warning(line)
        factory.close()
    assert file.read_text().split() == ["second"]


class Waiting(BaseTrigger):
    """This trigger waits until it is cancelled, and records how `cancellation` classifies that."""

    seen: ClassVar[dict] = {}

    def serialize(self):
        return "", {}

    async def run(self):
        try:
            self.seen["started"].set()
            yield await asyncio.Future()
        except asyncio.CancelledError as error:
            self.seen["shutdown"] = cancellation.is_shutdown(error)
            raise

    async def cleanup(self):
        self.seen["timed out"] = cancellation.has_timed_out(self)


async def create(kind, **fields):
    runner = TriggerRunner()
    runner.trigger_cache["ours"] = kind
    runner.to_create.append(
        RunTrigger(id=1, classpath="ours", encrypted_kwargs=Trigger.encrypt_kwargs({}), **fields)
    )
    await runner.create_triggers()
    return runner


@pytest.mark.parametrize(("hours_left", "timed_out"), [(None, False), (1, False), (-1, True)])
def test_a_cancelled_trigger_sees_no_shutdown_and_knows_whether_it_timed_out(hours_left, timed_out):
    async def scenario():
        Waiting.seen = {"started": asyncio.Event()}
        limit = hours_left and datetime.now(UTC) + timedelta(hours=hours_left)
        runner = await create(Waiting, timeout_after=limit)
        await Waiting.seen["started"].wait()
        runner.to_cancel.append(1)
        await runner.cancel_triggers()
        await asyncio.wait([runner.triggers[1]["task"]])

    asyncio.run(scenario())
    assert Waiting.seen["shutdown"] is False
    assert Waiting.seen["timed out"] is timed_out


def test_a_triggerer_that_shuts_down_cancels_its_triggers_with_no_message(monkeypatch):
    class Stopping(TriggerRunner):
        """This runner has the real `run` and `arun`, but no supervisor process."""

        async def init_comms(self):
            self.comms_decoder = Mock(_reader_task=asyncio.ensure_future(asyncio.Future()))
            Waiting.seen = {"started": asyncio.Event()}
            self.triggers = (await create(Waiting)).triggers
            await Waiting.seen["started"].wait()
            self.stop = True

    monkeypatch.setattr("signal.signal", Mock())
    Stopping().run()
    assert Waiting.seen["shutdown"] is True


class Batches(AcknowledgedTrigger):
    steps: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        Batches.instance = self

    def serialize(self):
        return "", {}

    async def batches(self):
        yield ["event"]
        self.steps.append("next batch")
        await asyncio.Future()


def test_a_watcher_gets_the_state_store_of_each_asset_that_it_feeds():
    async def scenario():
        runner = await create(Batches, watched_assets={"a": "s3://a", "b": "s3://b"})
        runner.triggers[1]["task"].cancel()
        return Batches.instance.asset_state_stores()

    stores = asyncio.run(scenario())
    assert len(stores) == 2
    assert all(callable(store.get) and callable(store.set) for store in stores)


def test_the_next_batch_is_requested_only_once_airflow_has_stored_the_last():
    async def scenario():
        manager, trigger = SharedStreamManager(), Batches()
        key = trigger.shared_stream_key()
        events = trigger.filter_shared_stream(manager.subscribe(trigger_id=1, trigger=trigger, key=key))
        steps.append(await anext(events))
        number = manager.bind_pending_event(trigger_id=1, key=key)
        rest = asyncio.ensure_future(anext(events))
        for step in ("stored", "end"):
            for _ in range(100):
                await asyncio.sleep(0)
            steps.append(step)
            manager.confirm_persisted([number])
        rest.cancel()
        await manager.stop_all()

    steps = Batches.steps = []
    asyncio.run(scenario())
    assert steps == ["event", "stored", "next batch", "end"]
