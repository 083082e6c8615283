"""Tests that a trigger preserves the message in which Airflow says why it cancelled the trigger."""

import asyncio
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor import JobSetTrigger
from airflow_provider_konduktor._airflow.cancellation import preserving_cancel_message
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._runtime.triggerer.saved_position import LeaseLost, SavedPosition
from tests.support.jobs import HOLD

REASON = "taken away"


def cancel_after(turns, task, reason=REASON):
    if turns:
        asyncio.get_running_loop().call_soon(cancel_after, turns - 1, task, reason)
    else:
        task.cancel(reason)


async def lose_lease(cancel):
    cancel()
    raise LeaseLost


async def time_out(cancel):
    try:
        async with asyncio.timeout(0):
            cancel()
            await asyncio.Future()
    except TimeoutError:
        await asyncio.Future()


@pytest.mark.parametrize("interruption", [lose_lease, time_out])
def test_the_cancel_message_survives_in_whichever_loop_iteration_it_comes(
    hook, launch, monkeypatch, interruption
):
    ref = launch(f"echo started; {HOLD}").ref

    async def cancelled(turns):
        async def before_showing(self, event):
            if isinstance(event, Output):
                await interruption(lambda: cancel_after(turns, task))

        async def as_airflow_does():
            try:
                await anext(trigger.run())
            except asyncio.CancelledError as cancellation:
                return cancellation.args

        monkeypatch.setattr(SavedPosition, "before_showing", before_showing)
        trigger = JobSetTrigger(ref.name, ref.namespace, hook.konduktor_conn_id, uid=ref.uid, log_ranks=[0])
        trigger._log = Mock()
        task = asyncio.create_task(as_airflow_does())
        return await task

    assert [asyncio.run(cancelled(turns)) for turns in range(12)] == [(REASON,)] * 12


def test_a_shutdown_that_cancels_an_open_request_first_is_not_mistaken_for_losing_the_trigger():
    async def scenario():
        request = asyncio.Future()

        async def ask():
            request.get_loop().call_soon(request.cancel, "Reader loop exited")
            try:
                await request
            finally:
                cancel_after(12, task, reason=None)

        task = asyncio.current_task()
        with pytest.raises(asyncio.CancelledError) as cancellation:
            await preserving_cancel_message(ask())
        return cancellation.value.args, task.cancelling()

    # If the trigger's own cancellation had not come yet, it would interrupt the last save.
    assert asyncio.run(scenario()) == ((), 1)
