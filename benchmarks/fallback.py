"""Measure how soon after `fallback_seconds` the JobSet of a job's next entry of resources exists."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.manifests.entries import Entries
from benchmarks.figures import Figure
from sandbox.waiting import wait_until
from tests.support.airflow_server import Airflow
from tests.support.jobs import task
from tests.support.kube import Kube
from tests.support.two_clusters import hold_gpus, running_two_clusters

RUNS = 5
SECONDS = 15
GOALS = {"worker": 5, "deferred": 15}
NEXT = {"in the same cluster": {"accelerators": "A100:8"}, "in another cluster": {"connection": "west"}}


def figures() -> Iterator[Figure]:
    delays = defaultdict(list)
    with (
        tempfile.TemporaryDirectory(prefix="konduktor-bench-") as folder,
        running_two_clusters(Path(folder)) as running,
        running.home.kube.fresh_namespace() as home,
        running.west.fresh_namespace(name=home.namespace) as west,
    ):
        running.airflow.wait_for_triggerers()
        hold_gpus(home, "node-1")
        for _ in range(RUNS):
            for mode in GOALS:
                for where, entry in NEXT.items():
                    target = west if "connection" in entry else home
                    delays[mode, where].append(_delay(running.airflow, home, target, mode, entry))
    for (mode, where), samples in delays.items():
        how = "on a worker" if mode == "worker" else mode
        yield Figure(
            f"From the limit until the next entry is submitted {where}, {how}", "s", samples, goal=GOALS[mode]
        )


def _delay(airflow: Airflow, home: Kube, target: Kube, mode: str, entry: dict[str, str]) -> float:
    small = {"accelerators": "H100:8", "cpus": "10m+", "memory": "0.1+"}
    spec = task("true", ordered=[{}, entry], job_config={"fallback_seconds": SECONDS}, **small)
    run = airflow.start(f"entries_{mode}", home, run=spec.pop("run"), others=spec)
    [first] = wait_until(lambda: home.get("jobsets"), "the first JobSet")
    limit = max(parse_time(first["metadata"]["creationTimestamp"]), Entries.of(first).since) + SECONDS
    wait_until(lambda: any(Entries.of(each).current for each in target.get("jobsets")), "the next", every=0.1)
    delay = time.time() - limit
    assert run.wait() == "success"
    return delay
