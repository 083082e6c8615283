"""Locks for what outlives an event loop, as an `asyncio.Lock` itself cannot."""

import asyncio
from collections.abc import Hashable
from weakref import WeakValueDictionary

_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


def lock_for(key: Hashable) -> asyncio.Lock:
    """The running loop's own, which lasts for as long as it is held or awaited."""
    return _locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock())
