"""What it costs to refuse input that is over a limit. Each case has a process of its own."""

import resource
import subprocess
import sys
import time

from tests.support.oversized import CASES

MAX_SECONDS, MAX_MEGABYTES = 1, 200


def measure(case: str) -> None:
    from airflow_provider_konduktor import SpecError, render

    spec = CASES[case][0]()
    began = time.perf_counter()
    try:
        render(spec)
    except SpecError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(time.perf_counter() - began, peak / 1e6)
    else:
        sys.exit(f"{case} was not refused.")


def main() -> bool:
    print(f"{'Input':28}{'Seconds':>8}{'Peak MB, with Airflow':>24}")
    within = True
    for case in CASES:
        answer = subprocess.check_output([sys.executable, "-m", "benchmarks.limits", case], text=True)
        seconds, megabytes = map(float, answer.split()[-2:])
        print(f"{case:28}{seconds:8.2f}{megabytes:24.0f}")
        within &= seconds < MAX_SECONDS and megabytes < MAX_MEGABYTES
    return within


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    elif not main():
        sys.exit(f"A refusal took over {MAX_SECONDS} s or {MAX_MEGABYTES} MB.")
