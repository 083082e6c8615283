"""Runs JobSetFinishedTrigger outside a triggerer."""

import queue
from contextlib import contextmanager
from types import SimpleNamespace

from anyio.from_thread import start_blocking_portal

from sandbox.waiting import wait_until


class Store(dict):
    set = dict.__setitem__

    @property
    def reported(self):
        return next((set(each["told"]) for each in list(self.values())), None)


def with_store(trigger, *stores):
    trigger.asset_state_store = SimpleNamespace(_by_name=dict(enumerate(stores)))
    return trigger


@contextmanager
def running(trigger):
    """Run the trigger, and yield a function that returns its next event."""
    events = queue.Queue()

    async def run():
        async for event in trigger.run():
            events.put(event.payload)

    with start_blocking_portal() as portal:
        future = portal.start_task_soon(run)
        yield (
            lambda: (
                wait_until(lambda: (future.done() and future.result()) or events.qsize(), "an event")
                and events.get()
            )
        )
        future.cancel()
    assert events.empty()
