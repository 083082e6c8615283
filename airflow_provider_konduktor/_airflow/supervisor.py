"""Talk to the triggerer's supervisor, the process that answers triggers' requests and writes their logs.

Each iteration of the supervisor's loop makes several database queries, answers one request, and reads a few
kilobytes from a socket of log lines. With many triggers it can be seconds behind, which causes two problems
for which Airflow has no API:

- It drops the lines that it reads after their trigger has ended, so a job's last lines would be lost.
- A write to the full socket blocks the event loop, and with it every trigger.

So this module asks the kernel how much of the socket is unread, and counts the supervisor's iterations.
"""

import asyncio
import contextvars
import fcntl
import logging
import math
import struct
import termios
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache

import structlog
from airflow.sdk.execution_time import comms, task_runner

from airflow_provider_konduktor._core.kube.locks import lock_for

# How much the supervisor reads from the log socket in one iteration.
BYTES_PER_ITERATION = 4096
# The default size of a socket's buffer on Linux.
SOCKET_BYTES = 212_992
# Triggers hold back their lines while more than this is unread. The rest of the buffer fits any one batch.
BUSY_BYTES = SOCKET_BYTES // 4

log = logging.getLogger(__name__)
_open_requests: set[asyncio.Future[None]] = set()
# Everything that was logged before this time has reached its file.
_written_until = -math.inf


@contextmanager
def open_request() -> Iterator[None]:
    """Count the block as a request to the supervisor, for `wait_until_idle`."""
    answered = asyncio.get_running_loop().create_future()
    _open_requests.add(answered)
    try:
        yield
    finally:
        _open_requests.discard(answered)
        answered.set_result(None)


async def wait_until_idle() -> None:
    """Wait until none of our requests is open, behind the callers that began to wait earlier.

    Requests that are not urgent call this first, so that a stop and Airflow's own requests queue behind few.
    """
    async with lock_for(wait_until_idle):
        while _open_requests:
            await asyncio.wait(_open_requests)


class _SupervisorPing:
    """Counts iterations of the supervisor's loop by sending it requests that do nothing.

    All callers share the one request that is in flight.
    """

    count = 0
    _request: asyncio.Task[None] | None = None

    @classmethod
    async def next(cls) -> None:
        if cls._request is None or cls._request.done():
            cls._request = asyncio.create_task(cls._send(), context=contextvars.Context())
        # A triggerer that is shutting down gets no answers, but its supervisor still reads the log.
        await asyncio.wait([cls._request], timeout=0.05)

    @classmethod
    async def _send(cls) -> None:
        try:
            await task_runner.SUPERVISOR_COMMS.asend(comms.MaskSecret(value=None))
        finally:
            cls.count += 1


async def logs_written(until: float = math.inf) -> None:
    """Wait until all that has been logged so far, or by the monotonic time `until`, is in its file."""
    global _written_until
    if until >= _written_until:
        began = time.monotonic()
        await _wait_until_read(leaving=0)
        _written_until = max(_written_until, began)


@asynccontextmanager
async def room_for_logs() -> AsyncIterator[None]:
    """Wait until the log socket can take a batch of lines.

    After the block, the caller must log before it awaits anything else.
    """
    async with lock_for(room_for_logs):
        if (unread_log_bytes() or 0) > BUSY_BYTES:
            await _wait_until_read(leaving=BUSY_BYTES)
        yield


async def _wait_until_read(leaving: int) -> None:
    """Wait until at most `leaving` bytes are unread.

    Other triggers may keep the socket full, so the wait also ends once the supervisor has had enough
    iterations to read what the socket holds now.
    """
    iterations = math.ceil((unread_log_bytes() or SOCKET_BYTES) / BYTES_PER_ITERATION) + 1
    goal = _SupervisorPing.count + iterations
    while _SupervisorPing.count < goal and ((unread := unread_log_bytes()) is None or unread > leaving):
        await _SupervisorPing.next()


def unread_log_bytes() -> int | None:
    """Return how many bytes of log the supervisor has yet to read, or None if the system does not say."""
    try:
        socket = structlog.get_config()["logger_factory"].io
        return int(struct.unpack("i", fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4)))[0])
    except (AttributeError, OSError, TypeError, ValueError):
        _warn_once()
        return None


@cache
def _warn_once() -> None:
    log.warning(
        "The Konduktor provider cannot measure this triggerer's log backlog. No lines are lost, but a job "
        "that prints quickly can delay other triggers. Streaming fewer ranks with log_ranks reduces that."
    )
