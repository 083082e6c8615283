"""1,000 deferred tasks in a real triggerer."""

import time
from collections.abc import Iterator

from benchmarks import meters, stage
from benchmarks.deferrals import defer
from benchmarks.event_loop import FEW, PEER
from benchmarks.figures import Figure
from benchmarks.probes import Idle
from benchmarks.sweeps import PeerSweep, Sweep
from sandbox.waiting import wait_until
from tests.support.airflow_server import Airflow, Run

# For each side, a count of the waits that are under way.
LOOKED = "select count(*) from xcom where value ->> 'uid' is not null"


def figures() -> Iterator[Figure]:
    nothing, ours, peer = (_measure(kind) for kind in (None, Sweep, PeerSweep))
    name = "1,000 in a triggerer"
    yield Figure(f"{name}: completion to event", "ms", ours["delay"], PEER, peer["delay"], goal=1 / 100)
    yield Figure(f"{name}: CPU in an idle minute", "ms", ours["cpu"], PEER, peer["cpu"], goal=1 / 20)
    idle = "1,000 triggers that do nothing"
    yield Figure(f"{name}: CPU in an idle minute", "ms", ours["cpu"], idle, nothing["cpu"])
    yield Figure(f"{name}: requests in an idle minute", "", ours["requests"], PEER, peer["requests"])
    yield Figure(f"{name}: until all have started", "s", ours["start"], PEER, peer["start"])


def _measure(kind: type[Sweep] | None) -> dict[str, list[float]]:
    found = {}
    with (
        stage.namespace() as kube,
        meters.account(kube) as account,
        stage.airflow(kube, stage.connections(account.kubeconfig)) as airflow,
    ):
        sweep = kind and kind(kube, FEW)
        run = defer(airflow, kube, sweep.triggers if sweep else [Idle().serialize()] * FEW)
        began = time.monotonic()
        wait_until(lambda: _started(airflow, kind), "the triggers to start", 1800, every=1)
        found["start"] = [time.monotonic() - began]
        pids = [each.pid for each in airflow.triggerers[0].processes()]
        found["cpu"], found["requests"] = meters.each_minute(
            lambda: meters.cpu_milliseconds(*pids), account.requests
        )
        if sweep:
            finished = sweep.finish_some()
            found["delay"] = [1000 * (_fired_at(run, index) - at) for index, at in finished.items()]
            sweep.remove()
    return found


def _started(airflow: Airflow, kind: type[Sweep] | None) -> bool:
    if kind is Sweep:
        return airflow.database(LOOKED) == [(FEW,)]
    sign = b"is incomplete" if kind else b"starting"
    return sum(sign in file.read_bytes() for file in (airflow.home / "logs").rglob("*.trigger.*")) == FEW


def _fired_at(run: Run, index: int) -> float:
    """Airflow may lose its own line about the event, if it has closed the task's log by then."""
    task = run.task(map_index=index)
    return wait_until(
        lambda: next((at for at, text in task.entries() if text == "Trigger fired event"), None), "the event"
    )
