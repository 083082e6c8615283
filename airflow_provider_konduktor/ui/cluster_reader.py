"""Ask clusters on behalf of a request. All viewers share the watches, which end once nobody looks."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from airflow_provider_konduktor._core.jobs.watch.namespace_cache import NamespaceCache
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor.exceptions import KonduktorError
from airflow_provider_konduktor.ui.targets import Place, settings_of

T = TypeVar("T")


class StillReading(KonduktorError):
    """The cluster has not answered yet."""


@dataclass
class _Answer:
    """The newest attempt, and the one before it."""

    attempt: asyncio.Future[Any]
    earlier: asyncio.Future[Any] | None = None
    came_at: float = math.inf


class Line:
    """To one cluster. It lives on the reading thread, and lets go of whatever nobody has asked for lately."""

    def __init__(self, access: CredentialSource) -> None:
        self.cluster = Cluster(access)
        self.cluster.retry_timeout = timings.page_retry_timeout
        self._boards: dict[Hashable, NamespaceCache] = {}
        self._answers: dict[Hashable, _Answer] = {}
        self._used_at: dict[Hashable, float] = {}
        self._closing = asyncio.create_task(self._close_when_idle(access))

    def touch(self, key: Hashable = None) -> None:
        self._used_at[key] = time.monotonic()

    def board(self, namespace: str) -> NamespaceCache:
        self.touch(namespace)
        if namespace not in self._boards:
            self._boards[namespace] = NamespaceCache(self.cluster, namespace)
        return self._boards[namespace]

    async def recent(self, key: tuple[object, ...], seconds: float, ask: Callable[[], Awaitable[T]]) -> T:
        """One answer, or one error, serves all for `seconds`, and for as long as the next is slow to come."""
        self.touch(key)
        answer = self._answers.get(key)
        if answer is None or time.monotonic() > answer.came_at + seconds:
            earlier = answer.attempt if answer else None
            answer = self._answers[key] = _Answer(asyncio.ensure_future(ask()), earlier)
            answer.attempt.add_done_callback(lambda _: setattr(answer, "came_at", time.monotonic()))
        await asyncio.wait([answer.attempt], timeout=timings.page_timeout / 2 if answer.earlier else None)
        found: T = (
            answer.attempt if answer.attempt.done() or not answer.earlier else answer.earlier
        ).result()
        return found

    async def _close_when_idle(self, access: CredentialSource) -> None:
        while self._used_at:
            key, oldest = min(self._used_at.items(), key=lambda each: each[1])
            if (left := oldest + timings.page_idle_timeout - time.monotonic()) > 0:
                await asyncio.sleep(left)
                continue
            del self._used_at[key]
            self._answers.pop(key, None)
            if board := self._boards.pop(key, None):
                board.close()
        del _lines[access]
        await self.cluster.close()


# It is given the namespace that the place means.
Question = Callable[[Line, str, Settings], Awaitable[T]]
_lines: dict[CredentialSource, Line] = {}
# Not the API server's own loop, which must stay free for the workers' heartbeats.
_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, name="konduktor-ui", daemon=True).start()


def ask_each(
    places: Iterable[Place], question: Question[T]
) -> tuple[dict[Place, T], dict[Place, BaseException]]:
    """Side by side: the answers, and the errors. No fault of one place hides another's jobs."""
    futures: dict[Place, Future[T]] = {}
    answers, errors = {}, dict[Place, BaseException]()
    for place in places:
        try:
            futures[place] = asyncio.run_coroutine_threadsafe(
                _ask(place, settings_of(place.conn_id), question), _loop
            )
        except Exception as error:
            errors[place] = error
    wait(futures.values(), timings.page_timeout)
    for place, future in futures.items():
        if failure := StillReading() if future.cancel() else future.exception():
            errors[place] = failure
        else:
            answers[place] = future.result()
    return answers, errors


async def _ask(place: Place, settings: Settings, question: Question[T]) -> T:
    if settings.access not in _lines:
        _lines[settings.access] = Line(settings.access)
    line = _lines[settings.access]
    line.touch()
    # A plugin that fetches credentials may take longer than a request waits.
    namespace = await asyncio.shield(settings.namespace_for(line.cluster, place.namespace))
    return await question(line, namespace, settings)
