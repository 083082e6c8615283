"""The triggerer's supervisor: the process that answers triggers' questions and writes their logs.

It reads log lines from a socket, a little in each turn of its loop, and answers on another. So it can be
seconds behind, and what it reads of a trigger after that has ended never reaches the task's log.
"""

import asyncio
import contextvars
import fcntl
import math
import struct
import termios
from typing import Any

import structlog
from airflow.sdk.execution_time import comms, task_runner

BYTES_A_TURN = 4096
# What a socket holds, unless the system has been tuned. A write to a full one blocks every trigger.
SOCKET_BYTES = 212_992


async def ask(message: Any) -> Any:
    return await task_runner.SUPERVISOR_COMMS.asend(message)


class _Turns:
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
            await ask(comms.MaskSecret(value=None))  # The one request that changes and reads nothing.
        finally:
            cls.count += 1


async def logs_written() -> None:
    """Return once all that has been logged so far is in its file."""
    goal = _Turns.count + math.ceil((_unread_bytes() or SOCKET_BYTES) / BYTES_A_TURN) + 1
    while _Turns.count < goal and _unread_bytes() != 0:
        await _Turns.next()


async def room_for_logs() -> None:
    if (_unread_bytes() or 0) > SOCKET_BYTES / 4:
        await logs_written()


def _unread_bytes() -> int | None:
    """None where it cannot be told. Waiting then takes longer, and is as sure."""
    try:
        socket = structlog.get_config()["logger_factory"].io
        return int(struct.unpack("i", fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4)))[0])
    except (AttributeError, OSError, TypeError, ValueError):
        return None
