"""What other jobs' log streams, and other people's pods, cost."""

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
        yield _deleting(kube)
    with stage.namespace() as kube, waiting(Sweep(kube, 10).triggers, kube.kubeconfig) as waiters:
        for name, make in {"plain pods and 800 events": make_noise, "pods of JobSets": _jobset_pod}.items():
            readings = []
            for turn in range(ROUNDS):
                before = waiters.cpu()
                for number in range(PODS):
                    make(kube, f"{name.split()[0]}-{turn}-{number}")
                readings.append(waiters.cpu() - before)
            yield Figure(f"CPU while other people make {PODS} {name}", "ms", readings)


def _jobset_pod(kube: Kube, name: str) -> None:
    spec = pod_of(render(task("true", name=name))[-1]) | {"schedulerName": "nobody"}
    about = {"name": name, "labels": {JOBSET_NAME_LABEL: name}}
    kube.request("POST", "pods", body={"metadata": about, "spec": spec})


def _deleting(kube: Kube) -> Figure:
    async def delete(ref: JobRef) -> float:
        async with connect(CredentialSource(kube_config=config)) as cluster:
            began = time.perf_counter()
            await stop.delete(cluster, ref)
            return 1000 * (time.perf_counter() - began)

    def deletes(stem: str) -> list[float]:
        return [first.portal.call(delete, unmanaged(kube, f"{stem}-{n}")) for n in range(DELETES)]

    config = kube.kubeconfig.read_text()
    job = stage.create(kube, render(task("while :; do echo more; sleep 1; done")))
    with followers(config) as start:
        first = start(job)
        first.wait_for_note("running")
        alone = deletes("alone")
        streams = [start(job, ranks={0}) for _ in range(STREAMS)]
        wait_until(lambda: all(each.lines() for each in streams), "the streams to open")
        beside = deletes("beside")
        assert not any(each.notes("cannot be read") for each in streams), "Too few inotify instances?"
    return Figure(f"A delete beside {STREAMS} open log streams", "ms", beside, "With none", alone)
