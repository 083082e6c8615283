"""Kills tasks and triggerers at each step of a release, which must always end with one stable version."""

import itertools
import os
import random
import threading
from collections import Counter
from pathlib import Path

import pytest

from airflow_provider_konduktor import ClusterError
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._runtime.worker import stop_policy
from sandbox.waiting import wait_until
from tests.support.airflow_runs import ENDED
from tests.support.airflow_server import running_airflow
from tests.support.load import assert_one_stable_version, hostname_of, route_for, steady_load
from tests.support.proxy import running_proxy, status
from tests.support.servers import Promote, Rollback, Site

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
SEED = int(os.environ.get("SOAK_SEED", 1))


def is_write(request):
    return request.method != "GET" and "dryRun" not in request.query


@pytest.fixture
def proxy(cluster):
    with running_proxy(cluster.kube.account.kubeconfig) as proxy:
        yield proxy


@pytest.fixture
def cut_off(proxy, monkeypatch):
    """Return a function that runs a try which makes only `writes` writes, as if SIGKILL came then.

    The function returns whether the try was cut off.
    """
    monkeypatch.setattr(stop_policy, "reason_to_stop", lambda *arguments: None)

    def run(task, writes):
        count = itertools.count()
        proxy.answer = lambda request: (
            status(403, "killed") if is_write(request) and next(count) >= writes else None
        )
        try:
            task.run()
        except ClusterError as error:
            if "killed" not in str(error):
                raise
            return True
        finally:
            proxy.reset()
        return False

    return run


@pytest.fixture
def release(cluster, kube, proxy, connection):
    """Yield a site that serves the version "0" under load, and a function that makes a serve task."""
    site = Site(kube, connection(kube_config_secret=proxy.config, namespace=kube.namespace))
    serving = {"route": route_for(kube), "drain_seconds": 10}

    def task(version, **arguments):
        return site.task(str(version), serving=serving, metadata={"version": str(version)}, **arguments)

    task(0).run()
    with steady_load(cluster, hostname_of(kube), pause=0.1, clients=1):
        yield site, task


def test_a_task_that_is_cut_off_after_each_write_in_turn_is_finished_by_its_retries(release, cut_off):
    site, task = release

    def run_with_cuts(each):
        # A try repeats some writes of the one before it, so the limit grows until it is not reached.
        assert next(writes for writes in itertools.count(1) if not cut_off(each, writes)) > 1

    run_with_cuts(canary := task(1, canary=20))
    run_with_cuts(canary.then(Promote))
    canary.then(Rollback, is_teardown=True).run()
    assert_one_stable_version(site, "1")
    run_with_cuts(canary := task(2, canary=20))
    run_with_cuts(canary.then(Rollback, is_teardown=True))
    assert_one_stable_version(site, "1")
    run_with_cuts(Rollback(site.conn_id))
    assert_one_stable_version(site, "0")
    assert set(site.kube.names("secrets")) == RolloutHistory.of(site.deployment()).secrets


@pytest.mark.parametrize("step", ["canary", "promote"])
def test_a_teardown_leaves_one_version_whichever_write_was_the_tasks_last(release, cut_off, step):
    site, task = release
    serving = "0"
    for writes in itertools.count(1):
        canary = task(writes, canary=20)
        if step == "promote":
            canary.run()
        was_cut_off = cut_off(canary.then(Promote) if step == "promote" else canary, writes)
        canary.then(Rollback, is_teardown=True).run()
        now = site.hook.get_deployment("web").metadata["version"]
        assert now in ({serving, str(writes)} if step == "promote" else {serving})
        assert_one_stable_version(site, serving := now)
        if not was_cut_off:
            break
    assert writes > 5
    assert serving == (str(writes) if step == "promote" else "0")


class Faults:
    """Kills a task's worker during one of its first writes, and its triggerer once the retry has deferred."""

    def __init__(self, airflow):
        self.kills = Counter()
        self._airflow, self._writes_left, self._crashing = airflow, {}, threading.Lock()
        airflow.proxy.hold = self._hold

    def _hold(self, request):
        namespace = next((each for each in list(self._writes_left) if f"/{each}/" in request.path), None)
        if not (namespace and is_write(request)):
            return None
        self._writes_left[namespace] -= 1
        return "after" if self._writes_left[namespace] == 0 else None

    def strike(self, task, kube, writes):
        airflow, held = self._airflow, len(self._airflow.proxy.held)
        self._writes_left[kube.namespace] = writes
        wait_until(
            lambda: any(kube.namespace in each.path for each in airflow.proxy.held[held:]), "a write", 600
        )
        task.kill_worker()
        self.kills["worker"] += 1
        if task.wait_for("deferred", *ENDED, attempt=2, seconds=600) == "deferred":
            self._crash_triggerer_of(task)
        assert task.wait(attempt=2, seconds=900) == "success", task.log(2)

    def _crash_triggerer_of(self, task):
        def is_taken():
            record = task.record()
            return record["triggerer_job"] or record["state"] != "deferred"

        wait_until(is_taken, "a triggerer", 600, every=0.5)
        with self._crashing:
            for triggerer in self._airflow.busy_triggerers():
                self._airflow.crash(triggerer)
                triggerer.start()
                self.kills["triggerer"] += 1


def test_releases_under_a_real_scheduler_survive_killed_workers_and_triggerers(cluster, connection, tmp_path):
    kubeconfig, dags = cluster.kube.account.kubeconfig, Path(__file__).parent / "dags"

    def scenario(kube, is_good):
        dice = random.Random(f"{SEED}{is_good}")
        site = Site(kube, connection(kube_config_path=str(kubeconfig), namespace=kube.namespace))
        serving = {"route": route_for(kube), "drain_seconds": 10}
        site.deploy("old", serving=serving, metadata={"version": "old"})
        with steady_load(cluster, hostname_of(kube), pause=0.1, clients=1):
            run = airflow.start("retrain", kube, version="new", is_good=is_good)
            for task_id in ("canary", "promote") if is_good else ("canary", "abort"):
                faults.strike(run.task(task_id), kube, dice.randint(1, 3 if task_id == "abort" else 5))
            assert run.task("abort").wait(attempt=1 if is_good else 2) == "success"
            assert run.wait() == ("success" if is_good else "failed")
            assert_one_stable_version(site, "new" if is_good else "old")
            if is_good:
                faults.strike(airflow.start("go_back", kube).task("rollback"), kube, dice.randint(1, 5))
                assert_one_stable_version(site, "old")

    with running_airflow(tmp_path, kubeconfig, two_triggerers=True, dags=dags) as airflow:
        faults = Faults(airflow)
        airflow.wait_for_triggerers()
        cluster.kube.run_in_namespaces(scenario, [True, False])
    assert faults.kills["triggerer"] >= 3
