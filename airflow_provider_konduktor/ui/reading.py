"""Ask clusters on behalf of a request. All viewers share the watches, which end once nobody looks."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from airflow_provider_konduktor.cluster.credentials import Access
from airflow_provider_konduktor.cluster.pool import Cluster
from airflow_provider_konduktor.exceptions import KonduktorError
from airflow_provider_konduktor.hooks.connection import Settings
from airflow_provider_konduktor.jobs.board import Board
from airflow_provider_konduktor.ui.places import Place, settings_of

T = TypeVar("T")
IDLE_SECONDS = 120
# A request holds one of the API server's threads. What takes longer goes on, for the page's next refresh.
WAIT_SECONDS = 4
PATIENCE_SECONDS = 2


class StillReading(KonduktorError):
    """The cluster has not answered yet."""


class Line:
    """To one cluster. It lives on the reading thread."""

    def __init__(self, access: Access) -> None:
        self.cluster = Cluster(access)
        self.cluster.patience = PATIENCE_SECONDS
        self.used_at = time.monotonic()
        self._boards: dict[str, Board] = {}
        self._answers: dict[Hashable, asyncio.Future[Any]] = {}
        self._closing = asyncio.create_task(self._close_when_idle(access))

    def board(self, namespace: str) -> Board:
        if namespace not in self._boards:
            self._boards[namespace] = Board(self.cluster, namespace)
        return self._boards[namespace]

    async def recent(self, key: Hashable, seconds: float, ask: Callable[[], Awaitable[T]]) -> T:
        """One answer, or one error, serves all who ask until `seconds` after it came."""
        if key not in self._answers:
            self._answers[key] = asyncio.ensure_future(ask())
            later = asyncio.get_running_loop().call_later
            self._answers[key].add_done_callback(lambda _: later(seconds, self._answers.pop, key))
        answer: T = await asyncio.shield(self._answers[key])
        return answer

    async def _close_when_idle(self, access: Access) -> None:
        while (left := self.used_at + IDLE_SECONDS - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)
        del _lines[access]
        for board in self._boards.values():
            board.close()
        await self.cluster.close()


Question = Callable[[Line, str, Settings], Awaitable[T]]
_lines: dict[Access, Line] = {}
# Not the API server's own loop, which must stay free for the workers' heartbeats.
_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, name="konduktor-ui", daemon=True).start()


def ask_each(
    places: Iterable[Place], question: Question[T]
) -> tuple[dict[Place, T], dict[Place, KonduktorError]]:
    """Side by side: the answers, and the errors. `question` is given the namespace that the place means."""
    futures: dict[Place, Future[T]] = {}
    answers, errors = {}, dict[Place, KonduktorError]()
    for place in places:
        try:
            futures[place] = asyncio.run_coroutine_threadsafe(
                _ask(place, settings_of(place.conn_id), question), _loop
            )
        except KonduktorError as error:
            errors[place] = error
    wait(futures.values(), WAIT_SECONDS)
    for place, future in futures.items():
        if future.cancel():
            errors[place] = StillReading()
        elif isinstance(failure := future.exception(), KonduktorError):
            errors[place] = failure
        else:
            answers[place] = future.result()
    return answers, errors


async def _ask(place: Place, settings: Settings, question: Question[T]) -> T:
    if settings.access not in _lines:
        _lines[settings.access] = Line(settings.access)
    line = _lines[settings.access]
    line.used_at = time.monotonic()
    # A plugin that fetches credentials may take longer than a request waits.
    namespace = await asyncio.shield(settings.namespace_for(line.cluster, place.namespace))
    return await question(line, namespace, settings)
