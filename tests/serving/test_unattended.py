"""Tests rollouts that no task follows to their end."""

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_konduktor import ClusterError, RolloutFailed
from airflow_provider_konduktor._core.serving import finish, start
from airflow_provider_konduktor._runtime.worker import stop_policy
from sandbox.waiting import wait_until
from tests.support.servers import BETTER, CRASH, HELD, TOO_MANY_CPUS


@pytest.mark.slow
def test_a_rollout_that_is_not_waited_for_can_be_sensed_and_the_next_run_finishes_it(site):
    assert not site.sense(mode="reschedule").is_done
    begun = site.deploy("one", metadata={"n": 1}, wait_for_completion=False)
    assert (begun["endpoint"], begun["metadata"]) == (f"http://web.{site.kube.namespace}.svc:8000", {"n": 1})
    assert site.sense().xcom_value == begun | {"revision": 1}
    good = site.pod_names()
    site.deploy("two", CRASH, metadata={"n": 2}, wait_for_completion=False)
    with pytest.raises(RolloutFailed, match="no such model") as caught:
        site.sense()
    assert (caught.value.rolled_back, len(site.pod_names())) == (False, 2)
    site.deploy("one", metadata={"n": 1})
    wait_until(lambda: site.pod_names() == good, "the rollback")
    assert len(site.kube.names("secrets")) == 2


@pytest.mark.slow
def test_a_version_that_has_served_is_promoted_although_its_pod_is_loading_again(site):
    site.deploy("best", HELD, metadata={"accuracy": 0.9}, wait_for_completion=False, startup_timeout=1)
    site.release()
    wait_until(lambda: site.hook.get_deployment("web").rolled_out, "the rollout")
    site.kube("delete", "pod", *site.pod_names())
    wait_until(lambda: not site.hook.get_deployment("web").ready_replicas, "the pod to be missed")
    assert not site.sense(mode="reschedule").is_done
    site.task("bad", keys={"cpus": TOO_MANY_CPUS}, startup_timeout=1).failure()
    assert site.hook.get_deployment("web").metadata == {"accuracy": 0.9}
    site.release()
    site.wait_for_answer("best")


@pytest.mark.slow
def test_a_first_version_that_never_served_is_removed_by_the_next_run(site):
    site.deploy("one", keys={"cpus": TOO_MANY_CPUS}, wait_for_completion=False, startup_timeout=1)
    (task := site.task("two")).run()
    assert "so its Deployment is removed" in task.wait_for_line("That rollout has ended")


@pytest.mark.slow
def test_a_clear_does_not_roll_back_a_version_that_is_already_serving(site):
    (task := site.task("one", wait_for_completion=False)).run()
    wait_until(lambda: site.hook.get_deployment("web").rolled_out, "the rollout")
    pods = site.pod_names()
    task.ti.max_tries += 1
    task.run()
    assert task.wait_for_line("is kept, although the task was cleared")
    assert site.pod_names() == pods


@pytest.fixture
def abort_try(monkeypatch):
    """Return a function that runs a try and aborts it at a given function, with no cleanup, like SIGKILL."""

    def fail(*arguments, **keywords):
        raise ClusterError("cut off")

    def run(task, owner, function):
        with monkeypatch.context() as patch:
            patch.setattr(stop_policy, "reason_to_stop", lambda *arguments: None)
            patch.setattr(owner, function, fail)
            with pytest.raises(ClusterError, match="cut off"):
                task.run()

    return run


def test_a_retry_finishes_the_work_of_an_interrupted_try(site, abort_try):
    arguments = {"serving": {"min_replicas": 1, "max_replicas": 2}, "keys": {"cpus": "10m+"}, "retries": 1}
    detached = site.task("one", **arguments, metadata={"accuracy": 0.1}, wait_for_completion=False)
    abort_try(detached, finish, "converge_early")
    detached.run()
    assert site.kube.names("horizontalpodautoscalers") == ["web-hpa"]

    worse = site.task("two", f"true; {HELD}", **arguments, metadata={"accuracy": 0.5}, **BETTER)
    abort_try(worse, start, "with_last_good")
    assert len(site.kube.names("secrets")) == 3
    worse.arguments["compare_with"] = {"accuracy": 0.9}
    with pytest.raises(AirflowSkipException):
        worse.run()
    assert len(site.kube.names("secrets")) == 2

    # If no retry comes, the next rollout deletes what the try has left.
    abort_try(site.task("three", f"true; {HELD}", **arguments), start, "with_last_good")
    assert len(site.kube.names("secrets")) == 3
    site.deploy("one", **arguments, metadata={"accuracy": 0.9})
    assert len(site.kube.names("secrets")) == 2
