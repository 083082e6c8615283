"""Tell why Airflow has cancelled a trigger.

Airflow cancels with a message when it takes a trigger away from this triggerer: its task was ended or
cleared, timed out, or went to another triggerer. At shutdown it cancels with no message.
`BaseTrigger.on_kill` is not enough to stop a job: it is not called for a timeout, and Airflow cancels the
trigger again each second, which can cut it short or skip it.
"""

import asyncio
from collections.abc import Coroutine
from datetime import UTC, datetime
from typing import Any, TypeVar

from airflow.triggers.base import BaseTrigger

from airflow_provider_konduktor._core.timings import timings

T = TypeVar("T")


def is_shutdown(cancellation: asyncio.CancelledError) -> bool:
    return not cancellation.args


def has_timed_out(trigger: BaseTrigger) -> bool:
    """Return whether the deferral's timeout, which Airflow's runner sets on the trigger, has passed."""
    limit = getattr(trigger, "timeout_after", None)
    return limit is not None and limit < datetime.now(UTC)


async def preserving_cancel_message(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` in a task of its own, since `timeout` and `gather` can drop a cancellation's message."""
    task = asyncio.create_task(work)
    # If we are cancelled, nothing else retrieves the task's exception.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        await asyncio.wait([task])
    finally:
        if task.cancel():
            await asyncio.wait([task])
    if task.cancelled():
        # At shutdown, Airflow first cancels open requests with a message. The trigger's own cancellation
        # follows.
        await asyncio.sleep(timings.shutdown_cancel_delay)
        raise asyncio.CancelledError
    return task.result()
