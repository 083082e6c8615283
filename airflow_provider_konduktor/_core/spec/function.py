"""This module sets a task's `run` to call the Python function that @task.konduktor decorates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from airflow_provider_konduktor._core.spec.sections import Issue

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
class FunctionCall:
    """A call of a Python function in the pods.

    Attributes:
        payload: The JSON that manifests/scripts/function.py reads.
        torchrun: Whether to start the function with torchrun.
    """

    payload: str
    torchrun: bool = False

    def set_run(self, data: dict[str, Any]) -> Iterator[Issue]:
        """Set `run` if the task has none, or else yield any error in the `run` that it has."""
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
