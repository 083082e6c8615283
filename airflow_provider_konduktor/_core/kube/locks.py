"""Provide locks to objects that outlive an event loop, which an `asyncio.Lock` cannot do."""

import asyncio
from collections.abc import Hashable
from weakref import WeakValueDictionary

_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


def lock_for(key: Hashable) -> asyncio.Lock:
    """Return the running event loop's lock for `key`. It exists for as long as it is held or awaited."""
    return _locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock())
