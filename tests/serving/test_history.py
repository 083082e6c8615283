"""Tests the versions that a server keeps, and going back to them."""

import json

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_konduktor import ClusterError, SpecError
from sandbox.waiting import wait_until
from tests.support.servers import CRASH, HELD, SERVE, Rollback


def test_another_dag_goes_back_once_and_the_owner_goes_on_deploying(site, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__ALLOWED_PATHS", str(tmp_path))

    def release(model):
        (tmp_path / "model").write_text(model)
        keys = {"workdir": str(tmp_path), "secrets": {"KEY": f"key-of-{model}"}}
        task = site.task("", f'VERSION="$(cat model) $KEY"; {SERVE}', keys=keys, metadata={"model": model})
        task.run()
        return task

    first, bad = release("first"), release("bad")
    rollback = Rollback(site.conn_id)
    assert rollback.run()["metadata"] == {"model": "first"}
    site.wait_for_answer("first key-of-first")
    serving, rolled_back = site.hook.list_versions("web")
    assert (serving.revision, serving.dag_id, serving.run_id) == (3, "retrain", first.ti.run_id)
    assert (rolled_back.revision, rolled_back.state, rolled_back.run_id) == (2, "rolled back", bad.ti.run_id)

    pods = site.pod_names()
    rollback.ti.max_tries += 1
    rollback.run()
    for _ in range(2):
        bad.ti.max_tries += 1
        with pytest.raises(AirflowSkipException, match="this version was rolled back"):
            bad.run()
    release("first")
    assert site.pod_names() == pods
    release("next")
    site.wait_for_answer("next key-of-next")


@pytest.mark.slow
def test_five_versions_are_kept_and_each_can_be_restored(site):
    for number in range(1, 7):
        site.deploy(f"v{number}", f"true {number}; {SERVE}", metadata={"n": number})
    site.deploy("v6", f"true 6; {SERVE}", metadata={"n": 6, "note": "the same pods"})
    assert site.history() == [(6, "serving"), *((number, "kept") for number in (5, 4, 3, 2))]
    assert len(site.kube.names("secrets")) == 10
    with pytest.raises(
        SpecError, match=r"has no revision 1. The revisions that it keeps are: 2, 3, 4, 5, 6."
    ):
        site.roll_back(to=1)

    site.roll_back(to="3")
    site.wait_for_answer("v3")
    pods = site.pod_names()
    site.roll_back(to=3)
    assert site.pod_names() == pods
    assert site.history() == [
        (7, "serving"),
        (6, "rolled back"),
        (5, "rolled back"),
        (4, "rolled back"),
        (2, "kept"),
    ]
    site.deploy("v8")
    assert site.roll_back()["metadata"] == {"n": 3}
    assert site.roll_back()["metadata"] == {"n": 2}
    with pytest.raises(SpecError, match="has no earlier good version"):
        site.roll_back()
    assert site.roll_back(to=6)["metadata"] == {"n": 6, "note": "the same pods"}
    site.wait_for_answer("v6")
    assert len(site.kube.names("secrets")) == 10
    site.delete()
    assert site.kube.names("secrets") == []


@pytest.mark.slow
def test_a_rollback_ends_a_rollout_and_its_retry_does_not_deploy_again(site):
    site.deploy("one")
    site.deploy("two")
    pods = site.pod_names()
    waiting = (task := site.task("three", HELD, retries=1)).start()
    task.wait_for_line("[replica 0] loading")
    site.roll_back()
    error = waiting.exception(120)
    assert (error.reason, error.rolled_back) == ("Aborted", True)
    with pytest.raises(AirflowSkipException, match="this version was rolled back"):
        task.run()
    wait_until(lambda: site.pod_names() == pods, "the rollback")


@pytest.mark.slow
def test_a_rollback_undoes_a_failed_version_that_was_left_in_place(site):
    site.deploy("one")
    pods = site.pod_names()
    site.task("bad", CRASH, rollback=False).failure()
    site.roll_back()
    wait_until(lambda: site.pod_names() == pods, "the rollback")
    assert len(site.kube.names("secrets")) == 2


@pytest.mark.slow
def test_a_rollback_downstream_of_a_serve_task_undoes_only_that_runs_version(site):
    site.deploy("one")
    (second := site.task("two")).run()
    (failed := site.task("bad", CRASH)).failure()
    failed.then(Rollback).run()
    site.wait_for_answer("two")
    for _ in range(2):
        second.then(Rollback).run()
        site.wait_for_answer("one")

    # The run was cleared from its start, and has trained another model.
    second.arguments["envs"], second.ti.max_tries = {"VERSION": "retrained"}, 1
    second.run()
    site.wait_for_answer("retrained")
    second.arguments["envs"], second.ti.max_tries = {"VERSION": "retrained again"}, 2
    second.run()
    for _ in range(2):
        second.then(Rollback).run()
        site.wait_for_answer("retrained")


@pytest.mark.slow
def test_a_rollback_of_a_version_that_nobody_followed_waits_for_the_restored_pods(site):
    site.deploy("one")
    site.deploy("two", wait_for_completion=False)
    wait_until(lambda: site.hook.get_deployment("web").rolled_out, "the rollout")
    site.roll_back()
    assert site.pod_names() == site.pods_of("one") != []
    assert site.history() == [(3, "serving"), (2, "rolled back")]


@pytest.mark.slow
def test_a_version_that_cannot_be_restored_leaves_the_serving_one(site):
    with pytest.raises(ClusterError, match="There is no Deployment"):
        site.roll_back()
    site.deploy("one", f"true; {SERVE}")
    [scripts] = (name for name in site.kube.names("secrets") if name.endswith("-scripts"))
    site.deploy("two")
    pods = site.pod_names()
    site.kube("delete", "secret", scripts)
    with pytest.raises(SpecError, match=f"its Secret {scripts} has gone"):
        site.roll_back()
    assert site.pod_names() == pods


@pytest.mark.slow
def test_a_version_keeps_a_fix_that_was_made_by_hand_and_its_own_replica_count(site):
    site.deploy("one", serving={"min_replicas": 2})
    site.kube("set", "env", "deployment/web", "VERSION=fixed")
    wait_until(lambda: site.hook.get_deployment("web").rolled_out, "the fix")
    site.deploy("two", dag_id="new owner", take_over=True)
    assert site.kube.names("poddisruptionbudgets") == []
    assert site.roll_back()["replicas"] == 2
    site.wait_for_answer("fixed")
    assert site.kube.names("poddisruptionbudgets") == ["web-pdb"]
    labels = [each["metadata"]["labels"] for each in site.kube.get("deployments,services")]
    assert "retrain" not in json.dumps(labels)
    site.deploy("three", dag_id="new owner")
