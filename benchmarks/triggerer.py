"""1,000 deferred tasks in a real triggerer."""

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

# Our waits that have seen their job, and have stored that.
LOOKED = "select count(*) from xcom where value ->> 'attempt' is not null"


def figures() -> Iterator[Figure]:
    nothing, ours, peer = (_measure(kind) for kind in (None, Sweep, PeerSweep))
    name = "1,000 in a triggerer"
    yield Figure(f"{name}: completion to event", "ms", ours["delay"], PEER, peer["delay"], goal=1 / 100)
    yield Figure("The same, from the sending of the request", "ms", ours["whole"], PEER, peer["whole"])
    yield Figure(f"{name}: CPU in an idle minute", "ms", ours["cpu"], PEER, peer["cpu"], goal=1 / 20)
    idle = "1,000 triggers that do nothing"
    yield Figure(f"{name}: CPU in an idle minute", "ms", ours["cpu"], idle, nothing["cpu"])
    yield Figure(f"{name}: requests in an idle minute", "", ours["requests"], PEER, peer["requests"])
    yield Figure(f"{name}: until all have stored their place", "s", ours["start"])


def _measure(kind: type[Sweep] | None) -> dict[str, list[float]]:
    found = {}
    with (
        stage.namespace() as kube,
        meters.account(kube) as account,
        stage.airflow(kube, stage.connections(account.kubeconfig)) as airflow,
    ):
        sweep = kind and kind(kube, FEW)
        defer(airflow, kube, sweep.triggers if sweep else [Idle().serialize()] * FEW)
        began = time.monotonic()
        wait_until(lambda: _started(airflow, kind), "the triggers to start", 1800, every=1)
        found["start"] = [time.monotonic() - began]
        pids = [each.pid for each in airflow.triggerers[0].processes()]
        found["cpu"], found["requests"] = meters.each_minute(
            lambda: meters.cpu_milliseconds(*pids), account.requests
        )
        if sweep:
            found |= sweep.finish_some(lambda: _fired(airflow))
            sweep.remove()
    return found


def _started(airflow: Airflow, kind: type[Sweep] | None) -> bool:
    if kind is Sweep:
        return airflow.database(LOOKED) == [(FEW,)]
    sign = b"is incomplete" if kind else b"starting"
    return sum(sign in file.read_bytes() for file in (airflow.home / "logs").rglob("*.trigger.*")) == FEW


def _fired(airflow: Airflow) -> dict[int, float]:
    """By index. Airflow notes an event in the task's log or, if it has closed that by then, in its own."""
    files = [airflow.triggerers[0].output, *(airflow.home / "logs").rglob("*.trigger.*")]
    lines = (line for file in files for line in file.read_text().splitlines() if "Trigger fired" in line)
    return {
        int(re.search(r"/train/(\d+)/", line)[1]): parse_time(re.search(r"\d{4}-[\d-]+T[\d:.]+Z", line)[0])
        for line in lines
    }
