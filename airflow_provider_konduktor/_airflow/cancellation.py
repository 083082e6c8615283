"""Airflow gives a reason when it cancels a trigger to take it away, and none when it shuts down."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from airflow_provider_konduktor._core.timings import timings

T = TypeVar("T")


async def preserving_cancel_message(work: Coroutine[Any, Any, T]) -> T:
    """Do the work in a task of its own, since `asyncio.timeout` and `gather` can drop or swap a reason."""
    task = asyncio.create_task(work)
    # Once we are cancelled, nothing else reads its error.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        await asyncio.wait([task])
    finally:
        if task.cancel():
            await asyncio.wait([task])
    if task.cancelled():
        # A triggerer that shuts down cancels open questions first, with a reason, and its triggers next.
        await asyncio.sleep(timings.shutdown_cancel_delay)
        raise asyncio.CancelledError
    return task.result()
