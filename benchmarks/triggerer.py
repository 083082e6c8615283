"""Measure the cost of 1,000 deferred tasks in a real triggerer."""

import re
import time
from collections.abc import Iterator

from airflow_provider_konduktor._core.kube.objects import parse_time
from benchmarks import meters, stage
from benchmarks.deferrals import defer
from benchmarks.event_loop import FEW, PEER
from benchmarks.figures import Figure
from benchmarks.probes import Idle
from benchmarks.sweeps import PeerSweep, Sweep
from sandbox.waiting import wait_until
from tests.support.airflow_server import Airflow

# This counts the triggers of ours that have seen their job, and have saved their progress to XCom.
COUNT_STARTED = "select count(*) from xcom where value ->> 'attempt' is not null"


def figures() -> Iterator[Figure]:
    baseline, ours, peer = (_measure(sweep_class) for sweep_class in (None, Sweep, PeerSweep))
    name = "1,000 in a triggerer"
    yield Figure(f"{name}: completion to event", "ms", ours["delay"], PEER, peer["delay"], goal=1 / 100)
    yield Figure("The same, from the sending of the request", "ms", ours["whole"], PEER, peer["whole"])
    yield Figure(f"{name}: CPU in an idle minute", "ms", ours["cpu"], PEER, peer["cpu"], goal=1 / 20)
    idle = "1,000 triggers that do nothing"
    yield Figure(f"{name}: CPU in an idle minute", "ms", ours["cpu"], idle, baseline["cpu"])
    yield Figure(f"{name}: requests in an idle minute", "", ours["requests"], PEER, peer["requests"])
    yield Figure(f"{name}: until all have saved their log position", "s", ours["start"])


def _measure(sweep_class: type[Sweep] | None) -> dict[str, list[float]]:
    """Return the samples of each metric for a sweep's triggers, or for idle triggers if given None."""
    samples = {}
    with (
        stage.namespace() as kube,
        meters.account(kube) as account,
        stage.airflow(kube, stage.connections(account.kubeconfig)) as airflow,
    ):
        sweep = sweep_class(kube, FEW) if sweep_class else None
        defer(airflow, kube, sweep.triggers if sweep else [Idle().serialize()] * FEW)
        began = time.monotonic()
        wait_until(lambda: _started(airflow, sweep_class), "the triggers to start", 1800, every=1)
        samples["start"] = [time.monotonic() - began]
        pids = [process.pid for process in airflow.triggerers[0].processes()]
        samples["cpu"], samples["requests"] = meters.each_minute(
            lambda: meters.cpu_milliseconds(*pids), account.requests
        )
        if sweep:
            samples |= sweep.finish_some(lambda: _fired(airflow))
            sweep.remove()
    return samples


def _started(airflow: Airflow, sweep_class: type[Sweep] | None) -> bool:
    """Return whether every trigger has started to wait."""
    if sweep_class is Sweep:
        return airflow.database(COUNT_STARTED) == [(FEW,)]
    marker = b"is incomplete" if sweep_class else b"starting"
    return sum(marker in file.read_bytes() for file in (airflow.home / "logs").rglob("*.trigger.*")) == FEW


def _fired(airflow: Airflow) -> dict[int, float]:
    """Return the time at which each trigger fired, by map index.

    Airflow logs an event in the task's log, or in the triggerer's if it has already closed the task's.
    """
    files = [airflow.triggerers[0].output, *(airflow.home / "logs").rglob("*.trigger.*")]
    lines = (line for file in files for line in file.read_text().splitlines() if "Trigger fired" in line)
    return {
        int(re.search(r"/train/(\d+)/", line)[1]): parse_time(re.search(r"\d{4}-[\d-]+T[\d:.]+Z", line)[0])
        for line in lines
    }
