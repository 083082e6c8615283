"""Triggers that measure the triggerer itself."""

import asyncio
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

NAP_SECONDS = 0.01


class Idle(BaseTrigger):
    """What Airflow spends on any wait."""

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.Idle", {}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        yield await asyncio.Future()


class Stalls(BaseTrigger):
    """Each second, writes the time, and the longest that the event loop has kept it waiting, in ms."""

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
                    await asyncio.sleep(NAP_SECONDS)
                    longest = max(longest, time.time() - before - NAP_SECONDS)
                print(began, 1000 * longest, file=file)
        yield
