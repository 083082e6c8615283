"""Measure the cost of other jobs' log streams, and of other people's pods in the namespace."""

import time
from collections.abc import Iterator

from airflow_provider_konduktor import render
from airflow_provider_konduktor._core.jobs.actions import stop
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.pool import connect
from airflow_provider_konduktor._core.manifests.conventions import JOBSET_NAME_LABEL
from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.sweeps import Sweep
from benchmarks.waiters import waiting
from sandbox.waiting import wait_until
from tests.support.following import followers, unmanaged
from tests.support.jobs import pod_of, task
from tests.support.kube import Kube
from tests.support.neighbours import make_noise

STREAMS = 300
DELETES = 25
ROUNDS, PODS = 5, 200


def figures() -> Iterator[Figure]:
    with stage.namespace() as kube:
        yield _measure_deletes(kube)
    with stage.namespace() as kube, waiting(Sweep(kube, 10).triggers, kube.kubeconfig) as waiters:
        for name, make in {
            "plain pods and 800 events": make_noise,
            "pods of JobSets": _create_jobset_pod,
        }.items():
            readings = []
            for repeat in range(ROUNDS):
                before = waiters.cpu()
                for number in range(PODS):
                    make(kube, f"{name.split()[0]}-{repeat}-{number}")
                readings.append(waiters.cpu() - before)
            yield Figure(f"CPU while other people make {PODS} {name}", "ms", readings)


def _create_jobset_pod(kube: Kube, name: str) -> None:
    spec = pod_of(render(task("true", name=name))[-1]) | {"schedulerName": "nobody"}
    metadata = {"name": name, "labels": {JOBSET_NAME_LABEL: name}}
    kube.request("POST", "pods", body={"metadata": metadata, "spec": spec})


def _measure_deletes(kube: Kube) -> Figure:
    """Compare the time to delete a JobSet with and without many log streams open in the process."""

    async def delete(ref: JobRef) -> float:
        async with connect(CredentialSource(kube_config=config)) as cluster:
            began = time.perf_counter()
            await stop.delete(cluster, ref)
            return 1000 * (time.perf_counter() - began)

    def time_deletes(prefix: str) -> list[float]:
        return [first.portal.call(delete, unmanaged(kube, f"{prefix}-{n}")) for n in range(DELETES)]

    config = kube.kubeconfig.read_text()
    job = stage.create(kube, render(task("while :; do echo more; sleep 1; done")))
    with followers(config) as start:
        first = start(job)
        first.wait_for_note("running")
        alone = time_deletes("alone")
        streams = [start(job, ranks={0}) for _ in range(STREAMS)]
        wait_until(lambda: all(stream.lines() for stream in streams), "the streams to open")
        beside = time_deletes("beside")
        assert not any(stream.notes("cannot be read") for stream in streams), "Too few inotify instances?"
    return Figure(f"A delete beside {STREAMS} open log streams", "ms", beside, "With none", alone)
