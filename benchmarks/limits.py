"""Measure the time and memory that it takes to reject a task file that is over a limit.

Each case runs in its own process, so that it has its own peak memory.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.figures import Figure
from tests.support.oversized import CASES

MAX_SECONDS, MAX_MEGABYTES = 1, 200


def measure(case: str) -> None:
    """Render one oversized task file, and print the seconds and the peak megabytes until it is rejected."""
    from airflow.sdk.execution_time import macros

    from airflow_provider_konduktor import SpecError, render

    spec = CASES[case][0]()
    began = time.perf_counter()
    try:
        render(spec, context={"macros": macros})
    except SpecError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(time.perf_counter() - began, peak / 1e6)
    else:
        sys.exit(f"{case} was not refused.")


def figures() -> Iterator[Figure]:
    command = [sys.executable, "-m", "benchmarks.limits"]
    outputs = [subprocess.check_output([*command, case], text=True).split()[-2:] for case in CASES]
    seconds, megabytes = zip(*(map(float, output) for output in outputs), strict=True)
    name = f"Refusing each of {len(CASES)} task files that are over a limit"
    yield Figure(name, "s", seconds, goal=MAX_SECONDS)
    yield Figure(f"{name}: peak memory, with Airflow", "MB", megabytes, goal=MAX_MEGABYTES)


if __name__ == "__main__":
    measure(sys.argv[1])
