"""Triggers that measure the triggerer itself."""

import asyncio
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

SLEEP_SECONDS = 0.01


class Idle(BaseTrigger):
    """A trigger that never fires, which shows what Airflow itself spends on each trigger."""

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.Idle", {}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        yield await asyncio.Future()


class Stalls(BaseTrigger):
    """A trigger that records how long the event loop is blocked.

    Each second, it appends a line to `path` with the time and that second's longest stall in milliseconds.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.Stalls", {"path": self.path}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        with Path(self.path).open("a", buffering=1) as file:  # noqa: ASYNC230
            while True:
                longest, began = 0.0, time.time()
                while (before := time.time()) < began + 1:
                    await asyncio.sleep(SLEEP_SECONDS)
                    longest = max(longest, time.time() - before - SLEEP_SECONDS)
                print(began, 1000 * longest, file=file)
        yield
