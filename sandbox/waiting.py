"""Wait for a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

from sandbox import SandboxError

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], what: str, seconds: float = 120, every: float = 0.1) -> T:
    """The first true value that `condition` gives."""
    start = time.monotonic()
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        if (now := time.monotonic()) > start + seconds:
            raise SandboxError(f"Waited {seconds:.0f} s in vain for {what}.")
        # Neither a costly condition nor a long wait may take the processor from what it waits for.
        time.sleep(max(every, min(max(3 * (now - began), (now - start) / 8), 1)))
