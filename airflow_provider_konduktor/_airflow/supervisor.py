"""The triggerer's supervisor: the process that answers triggers' questions and writes their logs.

In each turn of its loop it asks the database several things, reads a little from a socket of log lines,
and answers one question on another. So it can be seconds behind, and what it reads of a trigger after
that has ended never reaches the task's log.
"""

import asyncio
import contextvars
import fcntl
import math
import struct
import termios
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import structlog
from airflow.sdk.execution_time import comms, task_runner

from airflow_provider_konduktor._core.kube.locks import lock_for

BYTES_A_TURN = 4096
# What a socket holds, unless the system has been tuned. A write to a full one blocks every trigger.
SOCKET_BYTES = 212_992
# The rest holds any one batch of lines.
BUSY_BYTES = SOCKET_BYTES // 4


_questions: set[asyncio.Future[None]] = set()
# All that was logged before this time is in its file.
_written_until = -math.inf


async def ask(message: Any) -> Any:
    _questions.add(answered := asyncio.get_running_loop().create_future())
    try:
        return await task_runner.SUPERVISOR_COMMS.asend(message)
    finally:
        _questions.discard(answered)
        answered.set_result(None)


async def wait_until_idle() -> None:
    """Wait in line until no question of ours is open. Airflow's own, and a stop, then wait behind few."""
    async with lock_for(wait_until_idle):
        while _questions:
            await asyncio.wait(_questions)


class _SupervisorPing:
    """Each answer shows that the supervisor has taken a turn. One question at a time serves all who count."""

    count = 0
    _question: asyncio.Task[None] | None = None

    @classmethod
    async def next(cls) -> None:
        if cls._question is None or cls._question.done():
            cls._question = asyncio.create_task(cls._ask(), context=contextvars.Context())
        # A triggerer that shuts down hears no answers, but its supervisor still reads.
        await asyncio.wait([cls._question], timeout=0.05)

    @classmethod
    async def _ask(cls) -> None:
        try:
            # The one request that changes and reads nothing.
            await task_runner.SUPERVISOR_COMMS.asend(comms.MaskSecret(value=None))
        finally:
            cls.count += 1


async def logs_written(until: float = math.inf) -> None:
    """Return once all that has been logged so far, or by the time `until`, is in its file."""
    global _written_until
    if until >= _written_until:
        began = time.monotonic()
        await _read_down_to(0)
        _written_until = max(_written_until, began)


@asynccontextmanager
async def room_for_logs() -> AsyncIterator[None]:
    """Each trigger gets its turn. After the block, it must log before it awaits anything else."""
    async with lock_for(room_for_logs):
        if (_unread_bytes() or 0) > BUSY_BYTES:
            await _read_down_to(BUSY_BYTES)
        yield


async def _read_down_to(unread: int) -> None:
    """Or until as much has been read as there is now, since others may keep writing."""
    goal = _SupervisorPing.count + math.ceil((_unread_bytes() or SOCKET_BYTES) / BYTES_A_TURN) + 1
    while _SupervisorPing.count < goal and ((left := _unread_bytes()) is None or left > unread):
        await _SupervisorPing.next()


def _unread_bytes() -> int | None:
    """None where it cannot be told. Waiting then takes longer, and is as sure."""
    try:
        socket = structlog.get_config()["logger_factory"].io
        return int(struct.unpack("i", fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4)))[0])
    except (AttributeError, OSError, TypeError, ValueError):
        return None
