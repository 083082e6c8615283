"""Measure the cost of 1,000 and of 10,000 triggers on one event loop."""

from collections.abc import Iterator

from benchmarks import meters, stage
from benchmarks.figures import Figure
from benchmarks.sweeps import PeerSweep, Sweep
from benchmarks.waiters import waiting

FEW, MANY = 1000, 10_000
STARTS = 3
PEER = "`KubernetesJobOperator`'s trigger"


def figures() -> Iterator[Figure]:
    peer = _measure(PeerSweep, FEW, starts=1)
    few, many = (_measure(Sweep, count, STARTS) for count in (FEW, MANY))
    yield Figure("1,000 waits: completion to event", "ms", few["delay"], PEER, peer["delay"], goal=1 / 100)
    yield Figure("The same, from the sending of the request", "ms", few["whole"], PEER, peer["whole"])
    yield Figure("1,000 waits: CPU in an idle minute", "ms", few["cpu"], PEER, peer["cpu"], goal=1 / 20)
    yield Figure("1,000 waits: requests in an idle minute", "", few["requests"], PEER, peer["requests"])
    for name, unit, key, goal in (
        ("requests in an idle minute", "", "requests", 1),
        ("completion to event", "ms", "delay", None),
        ("start-up, for each", "ms", "start", 1),
        ("memory, for each", "KiB", "memory", 1),
    ):
        yield Figure(f"10,000 waits: {name}", unit, many[key], "Our own 1,000", few[key], goal)
    yield Figure("10,000 waits: memory, for each", "KiB", many["memory"], goal=50)


def _measure(sweep_class: type[Sweep], count: int, starts: int) -> dict[str, list[float]]:
    """Return the samples of each metric for `count` triggers, which are started `starts` times."""
    samples: dict[str, list[float]] = {"start": [], "memory": []}
    with stage.namespace() as kube, meters.account(kube) as account:
        sweep = sweep_class(kube, count)
        for start in range(starts):
            with waiting(sweep.triggers, account.kubeconfig) as waiters:
                samples["start"].append(1000 * waiters.seconds / count)
                samples["memory"].append(waiters.kibibytes / count)
                if start == starts - 1:
                    samples["cpu"], samples["requests"] = meters.each_minute(waiters.cpu, account.requests)
                    samples |= sweep.finish_some(waiters.fired)
        sweep.remove()
    return samples
