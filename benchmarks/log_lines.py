"""A job prints a million lines as fast as it can."""

import re
from collections import defaultdict
from collections.abc import Iterator

from benchmarks import stage
from benchmarks.deferrals import defer
from benchmarks.figures import Figure
from benchmarks.probes import Stalls
from tests.support.airflow_server import Task

LINES = 1_000_000
RUNS = 3
RUN = f"seq {LINES} | sed 's/.*/step & loss 0.6931/'"
PEER = "`KubernetesPodOperator`"


def figures() -> Iterator[Figure]:
    times, lost, stalls = defaultdict(list), defaultdict(list), []
    with stage.namespace() as kube, stage.airflow(kube) as airflow:
        # Airflow's own import of a trigger's module holds the loop, once.
        stage.run(airflow, kube, "ours_deferred", run="true")
        defer(airflow, kube, [Stalls(str(probe := airflow.home / "stalls")).serialize()])
        for _ in range(RUNS):
            for dag_id in ("ours_worker", "pod_worker", "ours_deferred", "pod_deferred"):
                probe.open("w").close()
                task, seconds = stage.run(airflow, kube, dag_id, run=RUN)
                if dag_id == "ours_deferred":
                    stalls.append(max(float(line.split()[1]) for line in probe.read_text().splitlines()))
                times[dag_id].append(seconds)
                lost[dag_id].append(_lost(task))
    for mode, name, peer in (("worker", "on a worker", PEER), ("deferred", "deferred", f"{PEER}, deferred")):
        name = f"A million lines, {name}"
        yield Figure(name, "s", times[f"ours_{mode}"], peer, times[f"pod_{mode}"], goal=1 / 2)
        yield Figure(f"{name}: lost, repeated or out of order", "", lost[f"ours_{mode}"], goal=0)
        yield Figure(f"The same for {peer}", "", lost[f"pod_{mode}"])
    yield Figure("A million lines, deferred: the event loop's longest stall", "ms", stalls, goal=100)


def _lost(task: Task) -> int:
    """Only the lines that were streamed count, and not the last ones that our worker prints again."""
    found = []
    for file in sorted(task.files(), key=lambda file: ".trigger." not in file.name):
        found += map(int, re.findall(rb"\] (?:logs: )?step (\d+) loss", file.read_bytes()))
        file.unlink()
    in_order = sum(after > before for before, after in zip([0, *found], found, strict=False))
    return (LINES - in_order) + (len(found) - in_order)
