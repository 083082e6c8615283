"""Measure how fast and how completely a task logs a million lines that its job prints at full speed."""

import re
from collections import defaultdict
from collections.abc import Iterator

from benchmarks import stage
from benchmarks.deferrals import defer
from benchmarks.figures import Figure
from benchmarks.probes import Stalls
from tests.support.airflow_runs import Task

LINES = 1_000_000
RUNS = 3
# The sleep lets every operator start following the log, so that none loses lines by starting late.
RUN = f"sleep 10; seq {LINES} | sed 's/.*/step & loss 0.6931/'"
PREFIX = re.compile(r"^\[(rank 0|base)\] (logs: )?", re.MULTILINE)
PEER = "`KubernetesPodOperator`"


def figures() -> Iterator[Figure]:
    times, lost, stalls = defaultdict(list), defaultdict(list), []
    with stage.namespace() as kube, stage.airflow(kube) as airflow:
        probe = airflow.home / "stalls"
        defer(airflow, kube, [Stalls(str(probe)).serialize()])
        for _ in range(RUNS):
            for dag_id in ("ours_worker", "pod_worker", "ours_deferred", "pod_deferred"):
                task, _ = stage.run(airflow, kube, dag_id, run=RUN)
                first, last, numbers = _read(task)
                times[dag_id].append((last - first) * LINES / len(numbers))
                lost[dag_id].append(lost_or_repeated(numbers))
                if dag_id == "ours_deferred":
                    seconds = [map(float, line.split()) for line in probe.read_text().splitlines()]
                    stalls.append(max(stall for at, stall in seconds if first - 2 < at < last + 1))
    for mode, name, peer in (("worker", "on a worker", PEER), ("deferred", "deferred", f"{PEER}, deferred")):
        name = f"A million lines, {name}"
        yield Figure(name, "s", times[f"ours_{mode}"], peer, times[f"pod_{mode}"], goal=1 / 2)
        yield Figure(f"{name}: lost or repeated", "", lost[f"ours_{mode}"], goal=0)
        yield Figure(f"The same for {peer}", "", lost[f"pod_{mode}"])
    yield Figure("A million lines, deferred: the event loop's longest stall", "ms", stalls, goal=100)


def _read(task: Task) -> tuple[float, float, list[int]]:
    """Return when the first and last lines were logged, and each line's number, and delete the log."""
    records = [(at, text) for at, text in task.entries() if PREFIX.match(text)]
    for file in task.files():
        file.unlink()
    # Line feeds are removed, because a log rotation can split a line in two.
    text = "".join(PREFIX.sub("", text) for _, text in records).replace("\n", "")
    return records[0][0], records[-1][0], list(map(int, re.findall(r"step (\d+) loss 0\.6931", text)))


def lost_or_repeated(numbers: list[int], printed: int = LINES) -> int:
    """Return how many of the `printed` lines are missing from `numbers`, plus how many are duplicates."""
    return (printed - len(set(numbers))) + (len(numbers) - len(set(numbers)))
