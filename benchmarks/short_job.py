"""Measure the duration of a task whose job runs for 3 s."""

import base64
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from airflow_provider_konduktor import render
from benchmarks import stage
from benchmarks.figures import Figure
from tests.support.jobs import task
from tests.support.kube import Kube

RUNS = 9
RUN = "sleep 3"


def figures() -> Iterator[Figure]:
    times = defaultdict(list)
    with stage.namespace() as kube, stage.airflow(kube) as airflow, tempfile.TemporaryDirectory() as keys:
        server = _write_keys(kube, Path(keys))
        # The DAGs alternate, and the first run of each only warms Airflow up.
        for repeat in range(RUNS + 1):
            for dag_id in ("bare", "ours_worker", "job_worker", "ours_deferred", "job_deferred"):
                bare = {"server": server, "keys": keys, "objects": _objects(kube)} if dag_id == "bare" else {}
                _, seconds = stage.run(airflow, kube, dag_id, run=RUN, **bare)
                if repeat > 0:
                    times[dag_id].append(seconds)
    name, operator = "A job of 3 s, on a worker", "`KubernetesJobOperator`"
    yield Figure(name, "s", times["ours_worker"], "A bare create and watch", times["bare"], goal=1.15)
    yield Figure(name, "s", times["ours_worker"], operator, times["job_worker"], goal=1)
    name = "A job of 3 s, deferred"
    yield Figure(name, "s", times["ours_deferred"], f"{operator}, deferred", times["job_deferred"], goal=1)


def _objects(kube: Kube) -> list[dict]:
    objects = render(task(RUN, name=f"bare-{uuid.uuid4().hex[:6]}"))
    return [item | {"metadata": item["metadata"] | {"namespace": kube.namespace}} for item in objects]


def _write_keys(kube: Kube, folder: Path) -> str:
    """Write the kubeconfig's certificates and key to `folder`, and return the API server's URL."""
    cluster, user = (kube.config()[f"{part}s"][0][part] for part in ("cluster", "user"))
    for name, data in {
        "ca.crt": cluster["certificate-authority-data"],
        "client.crt": user["client-certificate-data"],
        "client.key": user["client-key-data"],
    }.items():
        (folder / name).write_bytes(base64.b64decode(data))
    return cluster["server"]
