"""Pass a worker's SIGTERM on to whatever it is waiting for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class WokenBySigterm:
    """For an operator. Airflow calls `on_kill` in a signal's handler, where it must not call Airflow."""

    _got_sigterm = False
    _wake: Callable[[], None] | None = None

    def on_kill(self) -> None:
        self._got_sigterm = True
        if wake := self._wake:
            wake()

    @contextmanager
    def _waking(self, wake: Callable[[], None]) -> Iterator[None]:
        self._wake = wake
        try:
            if self._got_sigterm:
                wake()
            yield
        finally:
            self._wake = None
