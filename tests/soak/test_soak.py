"""Runs jobs under random faults.

`make soak` runs 500 of them. docs/development/contributing.md describes the method, and
docs/guides/retries.md has the results.
"""

import itertools
import json
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from sandbox.waiting import wait_until
from tests.soak import verdicts
from tests.soak.chaos import AirflowChaos
from tests.soak.cluster_faults import NodeChaos, PodChaos
from tests.support.airflow_runs import Task
from tests.support.airflow_server import running_airflow
from tests.support.buckets import Outage, S3Prefix
from tests.support.numbered_lines import LineCounts
from tests.support.proxy import running_proxy
from tests.support.several_nodes import several_nodes
from tests.support.two_clusters import west_of

JOBS = int(os.environ.get("SOAK_JOBS", 6))
SEED = int(os.environ.get("SOAK_SEED", 1))
AT_ONCE = min(JOBS, 8)
LINES = 150
# The connections of a job's two entries of resources. Four in seven jobs have only one entry.
ROUTES = (("proxied", "west"), None, ("proxied", "proxied"), None, ("west", "proxied"), None, None)
# Each try is a fork of the scheduler. With these modules imported there, no try has to import them.
PRELOAD = """
import sys
if "scheduler" in sys.argv:
    import boto3, kubernetes.config, kubernetes.utils
    import airflow_provider_konduktor._runtime.worker.job_run
    import airflow.providers.amazon.aws.hooks.base_aws
"""


@dataclass
class Soaked:
    number: int
    ending: str
    nodes: int
    task: Task

    @property
    def run_id(self):
        return self.task.run.run_id


@pytest.fixture
def cluster(sandbox, tmp_path_factory):
    with several_nodes(tmp_path_factory.mktemp("nodes"), count=4) as cluster:
        yield cluster


@pytest.fixture
def kube(cluster):
    with cluster.kube.fresh_namespace() as kube:
        yield kube
        cluster.restore()


@pytest.fixture
def west(cluster, kube, tmp_path_factory):
    with (
        west_of(cluster, tmp_path_factory.mktemp("west")) as other,
        other.fresh_namespace(name=kube.namespace) as west,
        running_proxy(west.account.kubeconfig) as west.proxy,
    ):
        yield west


@pytest.fixture
def s3(cluster):
    return S3Prefix(cluster.buckets)


@pytest.fixture
def outage(s3, kube):
    outage = Outage(s3, kube)
    outage.end()
    return outage


@pytest.fixture
def soaked_airflow(kube, west, s3, outage, tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/preload.py").write_text(PRELOAD)
    # Only the first cluster has the Service through which `outage` sends the pods to the bucket.
    extra = {"kube_config_secret": west.proxy.config, "bucket": s3.url, "storage_conn_id": "west_s3"}
    settings = {
        "AIRFLOW_CONN_SOAKED_S3": json.dumps(s3.connection),
        "AIRFLOW_CONN_WEST": json.dumps({"conn_type": "konduktor", "extra": extra}),
        "AIRFLOW_CONN_WEST_S3": json.dumps(s3.buckets.aws_connection()),
    }
    fields = {"bucket": s3.url, "storage_conn_id": "soaked_s3"}
    with running_airflow(
        tmp_path, kube.account.kubeconfig, True, settings=settings, fields=fields
    ) as airflow:
        yield airflow


def plans(chance):
    """Yield each job's number, mode, ending and node count. Every six jobs cover each mode and ending."""
    kinds = itertools.cycle(itertools.product(("deferred", "worker"), verdicts.FAILURE_OF_ENDING))
    for number, (mode, ending) in enumerate(kinds):
        yield number, mode, ending, chance.choice((1, 2))


def count_lines(task):
    return LineCounts.of_tries([task.entries(n + 1) for n in range(task.record()["try_number"])], LINES)


def restores_of(job, s3):
    return s3.texts(f"{s3.url}/audit/{job.number}")


def faults_of(job, s3):
    restores = restores_of(job, s3)
    checks = {
        "wrong outcome": verdicts.has_right_outcome(job.task, job.ending),
        f"wrong restore among {restores}": verdicts.restored_rightly(restores),
        "lost output": verdicts.has_right_outputs(job.task, job.nodes, s3),
    }
    return [fault for fault, is_right in checks.items() if not is_right]


@pytest.mark.slow
@pytest.mark.timeout(1500 + JOBS * 30)
def test_no_duplicate_orphan_wrong_outcome_wrong_restore_lost_output_or_lost_line(
    soaked_airflow, cluster, kube, west, s3, outage
):
    over, began, jobs, lock = threading.Event(), time.monotonic(), [], threading.Lock()
    upcoming = plans(random.Random(SEED))
    sources = [
        AirflowChaos(soaked_airflow, west.proxy, random.Random(SEED), over),
        NodeChaos(cluster, random.Random(SEED), over),
        PodChaos(kube, outage, random.Random(SEED), over),
    ]

    def run_jobs(_):
        while True:
            with lock:
                number, mode, ending, nodes = next(upcoming)
            has_made_each = all(source.has_made_each for source in sources)
            if any(each.done() for each in breaking) or (number >= JOBS and has_made_each):
                return
            conf = {"ending": ending, "nodes": nodes, "audit": f"{s3.url}/audit/{number}"}
            conf["route"] = ROUTES[number % len(ROUTES)]
            task = soaked_airflow.start(f"soaked_{mode}", kube, **conf).task()
            jobs.append(job := Soaked(number, ending, nodes, task))
            task.wait(seconds=1200, every=3)
            # A full run is long, so show a fault at once. A late write counts too, so all are checked again.
            print(f"{number} {job.run_id} {mode} {ending}:", faults_of(job, s3) or "right", flush=True)
            verdicts.delete_ended_jobsets(kube, west, job.run_id)

    def compare_clusters():
        while not over.wait(0.5):
            in_both.update(verdicts.in_two_clusters(*(each.get("jobsets") for each in (kube, west, kube))))

    in_both = set()
    with (
        kube.history("jobsets") as at_home,
        west.history("jobsets") as in_west,
        ThreadPoolExecutor(AT_ONCE + len(sources) + 1) as pool,
    ):
        breaking = [pool.submit(compare_clusters), *(pool.submit(source.run) for source in sources)]
        try:
            list(pool.map(run_jobs, range(AT_ONCE)))
        finally:
            over.set()
        for each in breaking:
            each.result()
    took = time.monotonic() - began
    wait_until(
        lambda: not verdicts.terminating(kube) + verdicts.terminating(west), "the last pods to stop", 400
    )
    history, endings = at_home + in_west, {job.run_id: job.ending for job in jobs}
    jobsets = {event["object"]["metadata"]["uid"]: event["object"] for event in history}
    # A job that restarts prints its lines again.
    restarted = verdicts.restarted_runs(history)
    logs = {job.run_id: count_lines(job.task) for job in jobs if job.run_id not in restarted}
    found = {
        "duplicates": verdicts.duplicates(at_home, endings) + verdicts.duplicates(in_west, endings),
        "duplicates across clusters": [*in_both, *verdicts.forks(jobsets)],
        "orphans": verdicts.orphans(kube) + verdicts.orphans(west),
        "faults of single jobs": {job.run_id: faults for job in jobs if (faults := faults_of(job, s3))},
        "logs with lines lost or repeated unannounced": [
            run for run, each in logs.items() if each.lost or each.repeated
        ],
    }
    tries = sum(job.task.record()["try_number"] for job in jobs)
    replacements = sum(map(verdicts.replaces_another, jobsets.values()))
    print(f"\nSeed {SEED}, {took:.0f} s: {len(jobs)} tasks, {tries} tries, {len(jobsets)} JobSets")
    print(f"{len(restarted)} tasks had a restart, and {replacements} JobSets replaced another")
    print("Fallbacks:", fallbacks := verdicts.fallbacks(jobsets))
    restored = sum(bool(text) for job in jobs for text in restores_of(job, s3).values())
    print(f"{restored} pods restored a checkpoint")
    print(Counter(job.ending for job in jobs), *(source.made for source in sources), sep="\n")
    print(sum(logs.values(), LineCounts()), found, sep="\n")
    assert not any(found.values()), found
    assert len(jobsets) >= len(jobs)
    assert fallbacks.keys() == {"within a cluster", "between clusters"}
