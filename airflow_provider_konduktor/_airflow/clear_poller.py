"""Notice a deferred task that was cleared.

Airflow cancels its trigger only once the task is scheduled again, which is hours later if the tasks before
it were cleared too. So one loop for the whole triggerer asks, about many tasks at a time.
"""

import asyncio
import contextvars
import itertools
import logging
from collections import defaultdict
from typing import Any

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._core.timings import timings

# The task ids go in a URL, whose length is limited.
TASKS_PER_REQUEST = 25

Waiter = tuple[asyncio.Future[None], Any]
log = logging.getLogger(__name__)
_waiting: dict[asyncio.Future[None], Any] = {}
_loops: set[asyncio.Task[None]] = set()


async def wait_until_cleared(ti: Any) -> None:
    """Return when the task instance has no state, as after a Clear."""
    future = asyncio.get_running_loop().create_future()
    _waiting[future] = ti
    if not _loops:
        task = asyncio.create_task(_poll(), context=contextvars.Context())
        _loops.add(task)
        task.add_done_callback(_loops.discard)
    try:
        await future
    finally:
        del _waiting[future]
        if not _waiting and _loops:
            _loops.pop().cancel()


async def _poll() -> None:
    while True:
        await asyncio.sleep(timings.clear_poll_interval)
        for dag_id, waiters in _batches():
            try:
                await _poll_batch(dag_id, waiters)
            except Exception as error:  # The next poll tries again.
                log.warning("Cannot tell whether tasks of %s were cleared: %s", dag_id, error)
            await asyncio.sleep(timings.clear_poll_spacing)


def _batches() -> list[tuple[str, list[Waiter]]]:
    by_task: defaultdict[tuple[str, str, str], list[Waiter]] = defaultdict(list)
    for future, ti in _waiting.items():
        by_task[ti.dag_id, ti.run_id, ti.task_id].append((future, ti))
    batches = []
    for dag_id, group in itertools.groupby(sorted(by_task), key=lambda key: key[0]):
        while keys := list(itertools.islice(group, TASKS_PER_REQUEST)):
            batches.append((dag_id, [waiter for key in keys for waiter in by_task[key]]))
    return batches


async def _poll_batch(dag_id: str, waiters: list[Waiter]) -> None:
    runs, tasks = {ti.run_id for _, ti in waiters}, {ti.task_id for _, ti in waiters}
    states = await task_state.read_states_in_trigger(dag_id=dag_id, run_ids=list(runs), task_ids=list(tasks))
    for future, ti in waiters:
        key = ti.task_id if ti.map_index in (None, -1) else f"{ti.task_id}_{ti.map_index}"
        # Airflow gives train[0] and a task named train_0 the same key. Only a request for a single task
        # instance can tell them apart.
        is_ambiguous = key in tasks if key != ti.task_id else key.rpartition("_")[0] in tasks
        if is_ambiguous or states.get(ti.run_id, {}).get(key, task_state.MISSING) is None:
            state = await task_state.read_state_in_trigger(ti)
            if state is None and not future.done():
                future.set_result(None)
