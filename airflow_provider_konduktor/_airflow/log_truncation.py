"""Airflow starts a trigger's log file afresh when a try comes back to a triggerer that has had it before."""

from collections import deque
from typing import Any

ERASED_NOTICE = (
    "This triggerer has had the task before, and Airflow has erased what it printed then. "
    "Unless logs are kept remotely, those lines are missing. `kubectl logs` may still have them."
)

_printed_for: deque[tuple[Any, int]] = deque(maxlen=10_000)


def remember(ti: Any) -> None:
    """A trigger that has printed is ending."""
    _printed_for.append((ti.id, ti.try_number))


def was_erased(ti: Any) -> bool:
    return (ti.id, ti.try_number) in _printed_for
