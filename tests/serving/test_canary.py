"""Tests a canary behind a plain Service."""

import pytest
import yaml
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor._runtime.worker.rollout_run import RolloutRun
from sandbox.waiting import wait_until
from tests.support.jobs import pod_config
from tests.support.servers import CRASH, FRAGILE, HELD, SERVE, Promote, Rollback, Task, manifest, service


def wait_for_no_canary(site):
    def leftovers():
        return [
            name
            for name in site.kube.names("deployments,services,secrets") + site.pod_names()
            if "canary" in name
        ]

    wait_until(lambda: not leftovers(), "the canary to go")


def test_a_canary_shares_the_traffic_until_it_is_promoted_and_a_teardown_then_does_nothing(site):
    first = site.task("one", canary=10)
    stable = first.run()
    assert (stable["canary"], first.then(Promote).run()) == (None, stable)

    second = site.task("two", f"true; {SERVE}", canary=10, metadata={"n": 2})
    canary = second.run()
    assert (canary["name"], canary["endpoint"]) == (
        "web",
        f"http://web-canary.{site.kube.namespace}.svc:8000",
    )
    assert "The canary of web gets 50% of the requests, since it has 1 of the Service's 2 pods." in second.log
    assert site.answers(canary["endpoint"]) == {"two"}
    assert site.answers(stable["endpoint"]) == {"one", "two"}
    assert site.hook.get_deployment("web").metadata == {}

    promote = second.then(Promote)
    promoted = promote.run()
    assert promoted == stable | {"revision": 2, "metadata": {"n": 2}}
    wait_for_no_canary(site)
    pods = site.pod_names()
    promote.ti.max_tries += 1
    assert promote.run() == promoted
    second.then(Rollback, is_teardown=True).run()
    Rollback(site.conn_id, is_teardown=True).run()
    same = site.task("two", f"true; {SERVE}", canary=10, metadata={"n": 2})
    assert same.run() == same.then(Promote).run() == promoted
    assert site.pod_names() == pods == site.pods_of("two")
    assert site.hook.list_versions("web")[0].run_id == second.ti.run_id


def test_a_teardown_aborts_a_canary_which_then_cannot_be_promoted(site):
    site.deploy("one")
    pods, secrets = site.pod_names(), site.kube.names("secrets")
    (task := site.task("two", canary=10)).run()
    task.then(Rollback, is_teardown=True).run()
    wait_for_no_canary(site)
    assert (site.pod_names(), site.kube.names("secrets")) == (pods, secrets)
    promote = task.then(Promote)
    assert "It was aborted, because retrain.serve in the run" in promote.failure().summary
    assert promote.xcoms["failure"]["reason"] == "Aborted"


@pytest.mark.slow
def test_a_retry_of_a_rollback_that_aborted_a_canary_does_not_go_back_a_version(site):
    site.deploy("one")
    site.deploy("two")
    pods = site.pod_names()
    site.deploy("three", canary=10)
    rollback = Rollback(site.conn_id, retries=1)
    for _ in range(2):
        rollback.run()
    wait_for_no_canary(site)
    assert site.pod_names() == pods


@pytest.mark.slow
def test_a_later_run_replaces_a_canary_and_the_earlier_run_cannot_touch_the_new_one(site):
    site.deploy("one")
    old, new = site.task("old", canary=10), site.task("new", canary=10)
    replaced = old.run()
    endpoint = new.run()["endpoint"]
    assert "started another canary" in old.then(Promote).failure().summary
    assert Promote(site.conn_id, canary=replaced["canary"]).failure().reason == "Aborted"
    old.then(Rollback, is_teardown=True).run()
    assert site.answers(endpoint) == {"new"}

    site.deploy("hotfix")
    wait_for_no_canary(site)
    assert "deployed another version" in new.then(Promote).failure().summary
    assert Promote(site.conn_id).failure().reason == "NoCanary"
    site.wait_for_answer("hotfix")


@pytest.mark.slow
def test_a_canary_that_fails_is_removed_and_one_that_has_died_is_not_promoted(site):
    site.deploy("one")
    pods = site.pod_names()
    error = site.task("bad", CRASH, canary=10).failure()
    assert error.summary.endswith("The canary is removed, and web goes on serving.")
    wait_for_no_canary(site)

    (task := site.task("two", FRAGILE, canary=10)).run()
    site.shell(site.pods_of("two")[0], "touch /dev/shm/crash")
    wait_until(lambda: not site.pods_of("two"), "the crash")
    assert task.then(Promote).failure().reason == "NotReady"
    assert site.pods_of("one") == pods
    site.delete()
    assert site.kube.names("deployments,services,secrets,pods") == []


@pytest.mark.slow
def test_a_canary_that_is_aborted_while_it_loads_comes_back_after_a_clear_and_not_by_a_retry(site):
    site.deploy("one")
    waiting = (task := site.task("two", HELD, canary=10, retries=1)).start()
    task.wait_for_line("[replica 0] loading")
    site.roll_back()
    assert waiting.exception(120).reason == "Aborted"
    with pytest.raises(AirflowSkipException, match="Clear the task to start it again"):
        task.run()
    wait_for_no_canary(site)
    task.ti.max_tries += 1
    waiting = task.start()
    site.release()
    assert waiting.result(120)["canary"]


@pytest.mark.slow
def test_a_rollback_during_a_promotion_restores_the_stable_version_and_removes_the_canary(site):
    site.deploy("one")
    pods = site.pod_names()
    (task := site.task("two", canary=10)).run()
    promoting = (promote := task.then(Promote, watch_seconds=300)).start()
    promote.wait_for_line("1 of 1 new pods are ready.")
    site.roll_back()
    assert promoting.exception(120).reason == "Aborted"
    wait_until(lambda: site.pod_names() == pods, "the rollback")
    wait_for_no_canary(site)


@pytest.mark.slow
def test_a_clear_does_not_bring_back_a_canary_that_was_promoted_and_rolled_back(site):
    site.deploy("one")
    (task := site.task("two", canary=10)).run()
    (promote := task.then(Promote)).run()
    site.roll_back()
    for each in (task, promote):
        each.ti.max_tries += 1
        with pytest.raises(AirflowSkipException, match="rolled back"):
            each.run()
    site.wait_for_answer("one")


@pytest.mark.slow
def test_a_promotion_takes_the_canarys_room_if_there_is_no_other(site):
    # Only one pod can hold a hostPort, so it stands in for the only spare GPU.
    keys = pod_config(containers=[{"ports": [{"containerPort": 1, "hostPort": 28472}]}])
    site.deploy("one")
    (task := site.task("two", keys=keys, canary=10)).run()
    (promote := task.then(Promote, startup_timeout=120)).run()
    assert promote.wait_for_line("so the canary's pods are stopped")
    site.wait_for_answer("two")


@pytest.mark.slow
def test_a_manifest_gets_a_canary_and_another_dag_promotes_it(site):
    def task(version, **arguments):
        return Task(site.conn_id, yaml.safe_dump_all([service("front"), manifest(version)]), **arguments)

    stable = task("one").run()
    canary = task("two", canary=50).run()
    assert site.answers(canary["endpoint"]) == {"two"}
    assert site.answers(stable["endpoint"]) == {"one", "two"}
    Promote(site.conn_id, canary=canary["canary"]).run()
    site.wait_for_answer("two", stable["endpoint"])
    versions = site.versions()
    task("two").run()
    assert site.versions() == versions


@pytest.mark.slow
def test_a_canary_never_takes_the_name_of_another_server(site):
    site.deploy("one")
    site.deploy("other", keys={"name": "web-canary"})
    pods = site.pod_names()
    with pytest.raises(SpecError, match="has the name that the canary needs"):
        site.deploy("two", canary=10)
    with pytest.raises(SpecError, match="too long for a canary"):
        site.deploy("two", keys={"name": "a" * 57}, canary=10)
    Rollback(site.conn_id, is_teardown=True).run()
    assert site.pod_names() == pods


@pytest.mark.slow
def test_a_rollback_undoes_a_promotion_that_has_served_with_nobody_following_it(site, monkeypatch):
    site.deploy("one")
    (task := site.task("two", canary=10)).run()
    with monkeypatch.context() as patch:
        patch.setattr(RolloutRun, "_follow", lambda *arguments: {})
        task.then(Promote).run()
    wait_until(lambda: site.hook.get_deployment("web").rolled_out, "the promotion")
    site.roll_back()
    wait_until(lambda: site.pod_names() == site.pods_of("one") != [], "the rollback")


@pytest.mark.slow
def test_a_promotion_whose_pods_crash_aborts_the_canary(site):
    site.deploy("one")
    pods = site.pod_names()
    (task := site.task("two", FRAGILE, canary=10)).run()
    promoting = (promote := task.then(Promote, watch_seconds=300)).start()
    promote.wait_for_line("1 of 1 new pods are ready.")
    [pod] = (name for name in site.pods_of("two") if "canary" not in name)
    site.shell(pod, "sleep 1; touch /dev/shm/crash")
    assert promoting.exception(120).reason == "Crashed"
    wait_until(lambda: site.pod_names() == pods, "the rollback")
    wait_for_no_canary(site)


@pytest.mark.slow
def test_a_canary_that_was_not_the_judged_one_is_never_promoted(site):
    site.deploy("one")
    of_a_run_without_canary = Promote(site.conn_id, canary="None")
    assert of_a_run_without_canary.run()["revision"] == 1
    (task := site.task("two", canary=10)).run()
    with pytest.raises(SpecError, match="canary is None, and web has a canary"):
        of_a_run_without_canary.run()

    # The run is cleared, with the stable version's spec.
    task.arguments["envs"], task.ti.max_tries = {"VERSION": "one"}, 1
    assert task.run()["canary"] is None
    assert task.then(Promote).run()["revision"] == 1
    wait_for_no_canary(site)
