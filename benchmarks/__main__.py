"""Run the benchmarks that are named, or all, and print their rows of docs/reference/performance.md."""

import os
import sys
import tempfile
from contextlib import ExitStack
from importlib import import_module

from benchmarks.figures import TABLE_HEADER
from sandbox import airflow_home, lifecycle
from sandbox.layout import Layout

WITHOUT_A_CLUSTER = ("parsing", "manifest_size", "limits")
# event_loop runs last, because the API server's memory stays high after its 10,000 JobSets.
ON_THE_SANDBOX = (
    "upload",
    "checkpoints",
    "short_job",
    "barrier",
    "log_lines",
    "neighbours",
    "page",
    "triggerer",
    "event_loop",
)
ON_THEIR_OWN_CLUSTER = ("node_loss", "fallback", "release")
NAMES = (*WITHOUT_A_CLUSTER, *ON_THEIR_OWN_CLUSTER, *ON_THE_SANDBOX)


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in NAMES]:
        sys.exit(f"There is no benchmark named {unknown[0]}. The names are {', '.join(NAMES)}.")
    missed = []
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="konduktor-bench-"))
        env = airflow_home.environment(airflow_home.offline(Layout().kubeconfig) | {"AIRFLOW_HOME": home})
        os.environ.clear()
        os.environ.update(env)
        if set(names) & set(ON_THE_SANDBOX):
            stack.enter_context(lifecycle.running(Layout()))
        print(TABLE_HEADER, flush=True)
        for name in names:
            for figure in import_module(f"benchmarks.{name}").figures():
                print(figure.row(), flush=True)
                if figure.falls_short:
                    missed.append(figure.name)
    if missed:
        sys.exit(f"Short of the goal: {'; '.join(missed)}.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(NAMES))
