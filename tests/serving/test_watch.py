"""Tests the time for which a new version is watched, and what `only_if_better` compares it with."""

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.jobs import pod_config
from tests.support.servers import BETTER, FRAGILE, SERVE, Task, manifest

QUICK_PROBE = pod_config(containers=[{"readinessProbe": {"periodSeconds": 1, "failureThreshold": 1}}])
TWO = {"min_replicas": 2, "probe": "/index.html"}


@pytest.mark.parametrize(
    ("fault", "reason", "cause"),
    [
        ("touch /dev/shm/crash", "Crashed", "was ready, and then ended with exit code 7"),
        pytest.param(
            "rm /tmp/www/index.html",
            "NotReady",
            "was ready, and then stopped being ready",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_version_that_goes_bad_once_it_is_ready_is_rolled_back_and_no_old_pod_stops(
    site, fault, reason, cause
):
    site.deploy("good", serving=TWO, metadata={"accuracy": 0.8})
    old = site.pod_names()
    keys = QUICK_PROBE if reason == "NotReady" else {}
    task = site.task("bad", FRAGILE, TWO, keys, watch_seconds=300, metadata={"accuracy": 0.99})
    waiting = task.start()
    task.wait_for_line("2 of 2 new pods are ready.")
    assert task.wait_for_line("is watched until it has stayed ready for 5m00s")
    assert site.pods_of("good") == old
    site.shell(site.pods_of("bad")[0], f"sleep 1; {fault}")
    error = waiting.exception(120)
    assert (error.reason, error.rolled_back) == (reason, True)
    assert cause in error.summary
    wait_until(lambda: site.pod_names() == old, "the rollback")
    assert site.hook.get_deployment("web").metadata == {"accuracy": 0.8}
    assert "minReadySeconds" not in site.deployment()["spec"]


@pytest.mark.slow
def test_a_version_that_stays_ready_is_promoted_and_the_next_run_changes_nothing(site):
    once = f"[ -e /dev/shm/crashed ] || {{ touch /dev/shm/crashed; sleep 2; exit 9; }}; {SERVE}"
    first = site.deploy("one", once, watch_seconds=4)
    [pod] = site.pods()
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 1
    assert "minReadySeconds" not in site.deployment()["spec"]
    versions = site.versions()
    assert (site.deploy("one", once, watch_seconds=4), site.versions()) == (first, versions)


@pytest.mark.slow
def test_a_pod_that_is_evicted_during_the_watch_does_not_fail_the_version(site):
    waiting = (task := site.task("one", watch_seconds=8)).start()
    task.wait_for_line("1 of 1 new pods are ready.")
    site.kube.evict(site.pod_names()[0])
    assert waiting.result(120)["revision"] == 1


@pytest.mark.slow
def test_with_room_for_one_more_pod_the_old_pods_stop_one_by_one(site):
    keys = {"config": {"kubernetes": {"provision_timeout": 3}}}
    site.deploy("one", serving={"min_replicas": 3})
    site.kube("create", "quota", "q", "--hard=pods=4")
    wait_until(lambda: site.kube.get("resourcequotas")[0]["status"].get("used"), "the quota")
    with site.kube.history("deployments") as changes:
        site.deploy("two", serving={"min_replicas": 3}, keys=keys, watch_seconds=4, startup_timeout=60)
    assert min(each["object"]["status"]["readyReplicas"] for each in changes) == 3
    assert len(site.pods_of("two")) == 3


def four_replicas(site, version, watch_seconds=0, **spec):
    deployment = manifest(version)
    deployment["spec"] |= {"replicas": 4} | spec
    return Task(site.conn_id, deployment, watch_seconds=watch_seconds, startup_timeout=120)


def test_a_manifest_with_no_strategy_keeps_its_old_pods_and_then_has_the_default_again(site):
    four_replicas(site, "one").run()
    with site.kube.history("deployments") as changes:
        four_replicas(site, "two", 3).run()
    assert min(each["object"]["status"]["availableReplicas"] for each in changes) == 4
    strategy = site.deployment()["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": "25%", "maxUnavailable": "25%"}
    versions = site.versions()
    four_replicas(site, "two", 3).run()
    assert site.versions() == versions
    four_replicas(site, "two", strategy={"type": "Recreate"}).run()
    assert site.deployment()["spec"]["strategy"] == {"type": "Recreate"}


@pytest.mark.slow
def test_a_manifest_with_no_strategy_still_rolls_out_where_there_is_no_room(site, monkeypatch):
    monkeypatch.setattr(timings, "room_timeout", 3)
    four_replicas(site, "one").run()
    site.kube("create", "quota", "q", "--hard=pods=4")
    wait_until(lambda: site.kube.get("resourcequotas")[0]["status"].get("used"), "the quota")
    with site.kube.history("deployments") as changes:
        four_replicas(site, "two", 1).run()
    assert min(each["object"]["status"]["readyReplicas"] for each in changes) == 3
    assert len(site.pods_of("two")) == 4


def test_only_if_better_needs_a_score_to_beat_and_ignores_a_server_that_is_down(site):
    site.deploy("unscored", FRAGILE)
    with pytest.raises(SpecError, match=r"has no accuracy in its metadata.*Pass its score as compare_with"):
        site.deploy("blind", metadata={"accuracy": 0.9}, **BETTER)
    assert site.hook.get_serving_version("web").envs["VERSION"] == "unscored"
    with pytest.raises(AirflowSkipException, match=r"0\.9 against 0\.895 .*by at least 0\.01"):
        site.deploy(
            "close", metadata={"accuracy": 0.9}, compare_with={"accuracy": 0.895}, min_margin=0.01, **BETTER
        )
    site.deploy("best", FRAGILE, metadata={"accuracy": 0.99}, compare_with={"accuracy": 0.5}, **BETTER)

    site.shell(site.pods_of("best")[0], "touch /dev/shm/crash")
    wait_until(lambda: not site.pods_of("best"), "the crash")
    (task := site.task("healthy", metadata={"accuracy": 0.6}, **BETTER)).run()
    assert task.wait_for_line("web has no ready pod, so the new version is not compared with it.")
    site.wait_for_answer("healthy")


@pytest.mark.slow
def test_a_fresh_score_of_an_earlier_version_does_not_let_a_worse_model_through(site):
    site.deploy("old", metadata={"accuracy": 0.9})
    late = site.task("late", metadata={"accuracy": 0.8}, compare_with={"accuracy": 0.7}, **BETTER)
    site.deploy("best", metadata={"accuracy": 0.85}, compare_with={"accuracy": 0.7}, **BETTER)
    with pytest.raises(AirflowSkipException, match=r"0\.8 against 0\.85"):
        late.run()


@pytest.mark.slow
def test_a_server_that_another_tool_has_scaled_to_zero_is_tried_with_one_pod_and_is_still_compared(site):
    external = {"serving": {"autoscaler": "external"}}
    site.deploy("one", metadata={"accuracy": 0.9}, **external)
    site.kube("scale", "deployment/web", "--replicas=0")
    with pytest.raises(AirflowSkipException):
        site.deploy("worse", metadata={"accuracy": 0.5}, **external, **BETTER)
    assert site.task("bad", "exit 3", **external).failure().reason == "CrashLoopBackOff"
    assert site.deployment()["spec"]["replicas"] == 0
    (task := site.task("two", **external)).run()
    assert task.wait_for_line("Replica 0 is the pod")
    assert site.deployment()["spec"]["replicas"] == 0
