"""Run the benchmarks that are named, or all, and print their rows of docs/performance.md."""

import os
import sys
import tempfile
from contextlib import ExitStack
from importlib import import_module

from benchmarks.figures import HEAD
from sandbox import airflow_home, lifecycle
from sandbox.layout import Layout

WITHOUT_A_CLUSTER = ("parsing", "manifest_size")
NAMES = (*WITHOUT_A_CLUSTER, "short_job", "barrier", "log_lines", "neighbours", "triggerer", "event_loop")


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in NAMES]:
        sys.exit(f"There is no benchmark named {unknown[0]}. The names are {', '.join(NAMES)}.")
    missed = []
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="konduktor-bench-"))
        own = airflow_home.environment(airflow_home.offline(Layout().kubeconfig) | {"AIRFLOW_HOME": home})
        os.environ.clear()
        os.environ.update(own)
        if set(names) - set(WITHOUT_A_CLUSTER):
            stack.enter_context(lifecycle.running(Layout()))
        print(HEAD, flush=True)
        for name in names:
            for figure in import_module(f"benchmarks.{name}").figures():
                print(figure.row(), flush=True)
                missed += [figure.name] * figure.falls_short
    if missed:
        sys.exit(f"Short of the goal: {'; '.join(missed)}.")


main(sys.argv[1:] or list(NAMES))
