"""A Python function that takes the place of a task's `run`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from airflow_provider_konduktor._core.spec.sections import Remark

VARIABLE = "KONDUKTOR_FUNCTION"
WITH_TORCHRUN = f'exec torchrun "${VARIABLE}"'
WITH_PYTHON = f"""\
for python in python python3; do
    ! "$python" -c 'import asyncio' 2>/dev/null || exec "$python" "${VARIABLE}"
done
echo "konduktor: the image has no Python 3 on its PATH, and @task.konduktor needs one"
exit 127
"""


@dataclass(frozen=True)
class Call:
    """`packet` is the JSON that manifests/scripts/function.py reads."""

    packet: str
    torchrun: bool = False

    def fill_in(self, data: dict[str, Any]) -> Iterator[Remark]:
        """Give the task its `run`, and yield what is wrong with one that it has."""
        if (run := data.get("run")) is None:
            data["run"] = WITH_TORCHRUN if self.torchrun else WITH_PYTHON
        elif VARIABLE not in str(run):
            yield (
                ("run",),
                'would never call the function. Remove it, as overrides={"run": None} does, or have it '
                f'start the script "${VARIABLE}".',
            )
        elif self.torchrun:
            yield ("run",), "says how to start the function, and so does torchrun=True. Keep one."
