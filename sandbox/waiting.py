"""Wait for a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

from sandbox import SandboxError

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], what: str, seconds: float = 120, every: float = 0.1) -> T:
    """Poll `condition` and return its first truthy value, or raise a SandboxError after `seconds`.

    `what` names the awaited thing in the error, and `every` is the shortest pause between polls.
    """
    start = time.monotonic()
    while True:
        poll_start = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        if now > start + seconds:
            raise SandboxError(f"Waited {seconds:.0f} s in vain for {what}.")
        # Polling takes CPU from the awaited work, so back off when a poll is slow or the wait is long.
        backoff = max(3 * (now - poll_start), (now - start) / 8)
        time.sleep(max(every, min(backoff, 1)))
