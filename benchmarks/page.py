"""Measure the Konduktor page with 1,000 jobs, in a real Airflow API server."""

import json
import time
from collections.abc import Iterator

from airflow_provider_konduktor._core.jobs.status.ranks import JOBSET
from airflow_provider_konduktor._core.manifests.conventions import JOBSET_NAME_LABEL, POD_INDEX
from benchmarks import meters, stage
from benchmarks.figures import Figure
from benchmarks.sweeps import Sweep
from sandbox.waiting import wait_until
from tests.support.jobs import pod_of
from tests.support.kube import Kube

JOBS, PAGE_LOADS = 1000, 25


def figures() -> Iterator[Figure]:
    with stage.namespace() as kube, meters.account(kube) as account:
        sweep = Sweep(kube, JOBS)
        for jobset in kube.get("jobsets"):
            _add_pod(kube, jobset)
        extra = {"kube_config_path": str(account.kubeconfig), "namespace": kube.namespace}
        settings = {
            "AIRFLOW_CONN_SHOWN": json.dumps({"conn_type": "konduktor", "extra": extra}),
            "AIRFLOW__KONDUKTOR__UI_CONNECTIONS": "shown",
            "AIRFLOW__KONDUKTOR__INSTALLATION_ID": "",
        }
        with stage.airflow(kube, settings) as server:

            def time_page_load(path: str) -> float:
                began = time.perf_counter()
                server.client.get(path).raise_for_status()
                return 1000 * (time.perf_counter() - began)

            began = time.perf_counter()
            wait_until(lambda: f"<b>{JOBS}</b>" in server.client.get("/konduktor/").text, "the whole list")
            yield Figure("1,000 jobs: the first page load", "s", [time.perf_counter() - began])
            before = account.requests()
            ours = [time_page_load("/konduktor/") for _ in range(PAGE_LOADS)]
            requests = account.requests() - before
            yield Figure("1,000 jobs: each later page load", "ms", ours)
            yield Figure(f"1,000 jobs: requests to the cluster in {PAGE_LOADS} page loads", "", [requests])
        sweep.remove()


def _add_pod(kube: Kube, jobset: dict) -> None:
    jobset_metadata = jobset["metadata"]
    labels = {
        JOBSET_NAME_LABEL: jobset_metadata["name"],
        JOBSET + "jobset-uid": jobset_metadata["uid"],
        JOBSET + "replicatedjob-name": "workers",
    }
    metadata = {"name": jobset_metadata["name"], "labels": labels, "annotations": {POD_INDEX: "0"}}
    kube.request(
        "POST", "pods", body={"metadata": metadata, "spec": pod_of(jobset) | {"schedulerName": "nobody"}}
    )
