"""Keep Airflow from erasing a trigger's log where that is foreseen, and detect it elsewhere.

Airflow truncates a trigger's log file when a try comes back to a triggerer that has run it before.
"""

import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow.sdk import conf

ERASED_NOTICE = (
    "This triggerer has had the task before, and Airflow has erased what it printed then. "
    "Unless logs are kept remotely, those lines are missing. `kubectl logs` may still have them."
)

_printed_for: deque[tuple[Any, int]] = deque(maxlen=10_000)


def remember(ti: Any) -> None:
    """Record that a trigger of this try has written to the log, and is ending."""
    _printed_for.append((ti.id, ti.try_number))


def keep(ti: Any) -> bool:
    """Rename the log file of a trigger whose task is going to defer again, and return whether it did.

    Airflow shows every file whose name begins like the try's. A remote log is uploaded by the file's name and
    is appended to, so it must not be renamed, and need not be.
    """
    from airflow.utils.helpers import log_filename_template_renderer

    if conf.getboolean("logging", "remote_logging"):
        return False
    with suppress(Exception):  # A custom template may need more of the task instance than a trigger has.
        own = Path(
            conf.get("logging", "base_log_folder") or "", log_filename_template_renderer()(ti=ti)
        ).expanduser()
        files = [
            file
            for file in own.parent.iterdir()
            if re.fullmatch(rf"{re.escape(own.name)}\.trigger\.[^.]+\.log", file.name)
        ]
        for file in files:
            file.rename(file.with_suffix(f".{time.time_ns()}.log"))
        return bool(files)
    return False


def was_erased(ti: Any) -> bool:
    """Return whether this triggerer has logged for this try before, in which case those lines are gone."""
    return (ti.id, ti.try_number) in _printed_for
