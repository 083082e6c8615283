"""Detect that Airflow has erased a trigger's log.

Airflow truncates a trigger's log file when a try comes back to a triggerer that has run it before.
"""

from collections import deque
from typing import Any

ERASED_NOTICE = (
    "This triggerer has had the task before, and Airflow has erased what it printed then. "
    "Unless logs are kept remotely, those lines are missing. `kubectl logs` may still have them."
)

_printed_for: deque[tuple[Any, int]] = deque(maxlen=10_000)


def remember(ti: Any) -> None:
    """Record that a trigger of this try has written to the log, and is ending."""
    _printed_for.append((ti.id, ti.try_number))


def was_erased(ti: Any) -> bool:
    """Return whether this triggerer has logged for this try before, in which case those lines are gone."""
    return (ti.id, ti.try_number) in _printed_for
