"""Tests deploying, changing, rolling back and deleting a server on a real cluster."""

import itertools
import json
from unittest.mock import AsyncMock

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_konduktor import RolloutFailed, SpecError
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory, NodeInfo
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.prepare import build
from sandbox.waiting import wait_until
from tests.support.jobs import pod_config
from tests.support.servers import BETTER, CRASH, HELD, SERVE, TOO_MANY_CPUS, Task, server


def test_a_client_sees_no_failure_through_a_good_rollout_and_bad_ones(site):
    serving = {"min_replicas": 2, "probe": "/", "drain_seconds": 10, "smoke": {"path": "/", "expect": "good"}}
    first = site.deploy("good 1", serving=serving, metadata={"accuracy": 0.8})
    assert first == {
        "name": "web",
        "namespace": site.kube.namespace,
        "endpoint": f"http://web.{site.kube.namespace}.svc:8000",
        "revision": 1,
        "replicas": 2,
        "metadata": {"accuracy": 0.8},
        "resources": None,
        "canary": None,
    }
    with site.client(first["endpoint"]) as answers:
        assert site.deploy("good 2", serving=serving, metadata={"accuracy": 0.9})["revision"] == 2
        good = site.pod_names()
        # This version would pass its probe, and would move the Service to another port.
        wrong = site.task(
            "bad", SERVE.replace("8000", "9000"), serving | {"ports": 9000}, metadata={"accuracy": 1}
        )
        error = wrong.failure()
        crash = site.task("good 3", CRASH, serving).failure()
        wait_until(lambda: set(site.kube.names("pods")) == {*good, "client"}, "every other pod to go")
    assert set(answers) == {"good 1", "good 2"}
    assert (error.reason, error.rolled_back) == ("SmokeFailed", True)
    assert (
        "konduktor: the smoke request to / failed: the answer lacks good. It begins: bad" in error.last_lines
    )
    assert (crash.reason, crash.last_lines) == ("CrashLoopBackOff", ["no such model"])
    assert "ended with exit code 3" in crash.summary
    assert crash.summary.endswith("It is rolled back, and the previous version goes on serving.")
    assert site.hook.get_deployment("web").metadata == {"accuracy": 0.9}


@pytest.mark.slow
def test_only_a_change_starts_a_rollout_and_unused_objects_are_deleted(site, tmp_path, monkeypatch):
    site.kube("create", "secret", "generic", "shared", "--from-literal=SHARED=first-shared")
    site.kube("create", "serviceaccount", "reader")
    (tmp_path / "model").write_text("one \U0001f600")
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "first-token")
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__ALLOWED_PATHS", str(tmp_path))
    keys = {"workdir": str(tmp_path), "secrets": ["shared"], "cpus": "10m+"} | pod_config(
        serviceAccountName="reader"
    )
    run = f'VERSION="$(cat model) $TOKEN $SHARED $VERSION"; {SERVE}'

    def deploy(**arguments):
        references = {"TOKEN": "variable:token"}
        return site.deploy(
            "\U0001f680\x85",
            run,
            {"max_replicas": 2, "min_replicas": 1, "probe": "/"},
            keys,
            secret_envs=references,
            **arguments,
        )

    first, pods, versions = deploy(), site.pod_names(), site.versions()
    assert (deploy(), site.versions(), site.pod_names()) == (first, versions, pods)
    assert deploy(metadata={"note": "same pods"}) == first | {"metadata": {"note": "same pods"}}
    assert site.pod_names() == pods
    changes = (
        lambda: (tmp_path / "model").write_text("two"),
        lambda: monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "second-token"),
        lambda: site.kube.patch("secret", "shared", {"stringData": {"SHARED": "second-shared"}}),
    )
    for revision, change in enumerate(changes, 2):
        change()
        assert deploy()["revision"] == revision
    site.wait_for_answer("two second-token second-shared \U0001f680")
    assert "second-token" not in json.dumps(site.kube.get("deployments,replicasets,pods"))
    assert len(site.kube.names("secrets")) == 1 + 4 * 4  # The shared one, and four for each version.

    site.deploy("plain")
    assert len(site.kube.names("secrets")) == 1 + 4 * 4 + 2
    assert site.kube.names("horizontalpodautoscalers") == []
    assert "serviceAccountName" not in site.deployment()["spec"]["template"]["spec"]
    for _ in range(2):
        site.delete()
        assert site.kube.names("deployments,pods,services,secrets") == ["shared"]
    assert site.hook.get_deployment("web") is None


@pytest.mark.slow
def test_replace_needs_no_spare_gpu_and_a_rollback_restores_the_old_files_and_secrets(
    site, tmp_path, monkeypatch
):
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__ALLOWED_PATHS", str(tmp_path))
    # Only one pod can hold a hostPort, so it stands in for the node's only GPU.
    keys = {"workdir": str(tmp_path)} | pod_config(
        containers=[{"ports": [{"containerPort": 1, "hostPort": 28471}]}]
    )
    run = f'echo "key $KEY"; [ "$(cat model)" != broken ] || exit 4; VERSION="$(cat model) $KEY"; {SERVE}'

    def task(model, rollout, **arguments):
        (tmp_path / "model").write_text(model)
        return site.task(
            "", run, {"rollout": rollout}, keys | {"secrets": {"KEY": f"key-of-{model}"}}, **arguments
        )

    task("one", "surge").run()
    [first] = site.pod_names()
    stuck = task("two", "surge")
    waiting = stuck.start()
    assert "set serving.rollout to replace" in stuck.wait_for_line("has no node")
    stuck.operator.on_kill()
    assert "told to stop" in str(waiting.exception(60))
    wait_until(lambda: site.pod_names() == [first], "the rollback")

    assert task("two", "replace", metadata={"model": 2}).run()["metadata"] == {"model": 2}
    # A rollback to this version must need no spare GPU either, although its own strategy is surge.
    task("two", "surge", metadata={"model": 2}).run()
    error = task("broken", "replace", metadata={"model": 3}).failure()
    assert error.last_lines == ["key ***"]
    assert error.summary.endswith("the previous version serves again once its pods are ready.")
    site.wait_for_answer("two key-of-two")
    assert site.hook.get_deployment("web").metadata == {"model": 2}
    assert len(site.kube.names("secrets")) == 2 * 4


@pytest.mark.slow
def test_each_kind_of_failure_has_its_reason_and_leaves_the_good_pod_running(site, monkeypatch):
    monkeypatch.setattr(timings, "container_wait_timeout", 1)
    site.deploy("good")
    pods, secrets = site.pod_names(), site.kube.names("secrets")
    unplaced = {"cpus": TOO_MANY_CPUS}
    cases = (
        ("ErrImagePull", "cannot start: ErrImagePull", {"keys": {"image_id": "sandbox.invalid/missing:1"}}),
        ("Timeout", "within startup_timeout (2s). 0 of 1 new pods", {"keys": unplaced, "startup_timeout": 2}),
        (
            "Timeout",
            "Insufficient cpu",
            {"keys": unplaced | {"config": {"kubernetes": {"provision_timeout": 3}}}},
        ),
        ("CrashLoopBackOff", "a server must keep running", {"run": "true"}),
        (
            "CrashLoopBackOff",
            "was stopped for failing a probe",
            {"run": "sleep 600", "serving": {"probe": {"startup_seconds": 2}}},
        ),
    )
    for reason, cause, arguments in cases:
        error = (task := site.task("bad", **arguments)).failure()
        assert (error.reason, error.rolled_back, cause in error.summary) == (reason, True, True), error
        assert task.xcoms["failure"]["summary"] == error.summary
        assert site.kube.names("secrets") == secrets
    wait_until(lambda: site.pod_names() == pods, "the bad pods to go")


def test_a_first_version_that_fails_is_removed_unless_rollback_is_off(site):
    never = {
        "keys": pod_config(containers=[{"image": "absent:1", "imagePullPolicy": "Never"}])
        | {"image_id": "absent:1"}
    }
    assert "so its Deployment is removed" in site.task("bad", **never).failure().summary
    site.kube.wait_until_empty()

    assert not site.task("bad", **never, rollback=False).failure().rolled_back
    site.deploy("good", metadata={"accuracy": 0.5}, **BETTER)
    good = site.pod_names()
    assert not site.task("bad", **never, rollback=False, metadata={"accuracy": 1}).failure().rolled_back
    assert len(site.pod_names()) == 2
    # The comparison and the rollback both use the version that serves, not the failed one that was left.
    assert site.task("bad too", **never, metadata={"accuracy": 0.6}, **BETTER).failure().rolled_back
    wait_until(lambda: site.pod_names() == good, "the rollback")
    assert site.hook.get_deployment("web").metadata == {"accuracy": 0.5}


def test_concurrent_runs_roll_out_one_at_a_time_and_none_deploys_a_worse_model(site):
    old = site.task("old", metadata={"accuracy": 0.7}, **BETTER, retries=1)
    old.run()
    best = site.task("best", HELD, metadata={"accuracy": 0.95}, **BETTER)
    first = best.start()
    best.wait_for_line("[replica 0] loading")
    others = [
        site.task("better", metadata={"accuracy": "0.9"}, **BETTER),
        site.task("crashing", CRASH, metadata={"accuracy": 0.99}, **BETTER),
    ]
    better, crashing = (each.start() for each in others)
    for each in others:
        assert best.ti.run_id in each.wait_for_line("has not ended. Waiting for it.")
    assert (first.done(), site.hook.get_deployment("web").metadata) == (False, {"accuracy": 0.7})
    site.release()
    assert first.result(120)["metadata"] == {"accuracy": 0.95}
    assert isinstance(crashing.exception(120), RolloutFailed)
    assert "accuracy is 0.9 against 0.95" in str(better.exception(120))

    # If the worker died after the rollout, the retry reports that rollout. After a Clear, it compares again.
    assert old.run()["metadata"] == {"accuracy": 0.7}
    old.ti.max_tries += 1
    with pytest.raises(AirflowSkipException, match=r"web is left as it is: accuracy is 0\.7 against 0\.95"):
        old.run()
    site.wait_for_answer("best")


@pytest.mark.slow
def test_the_best_of_several_concurrent_first_deploys_is_left_serving(site):
    tasks = [site.task(f"model {n}", metadata={"accuracy": n}, **BETTER) for n in range(4)]
    errors = [each.exception(240) for each in [task.start() for task in tasks]]
    assert errors[-1] is None
    assert all(each is None or isinstance(each, AirflowSkipException) for each in errors), errors
    site.wait_for_answer("model 3")
    assert len(site.kube.names("secrets")) == 1 + errors.count(None)  # The versions share their scripts.


@pytest.mark.slow
def test_an_edit_by_hand_during_a_rollout_is_not_undone(site):
    site.deploy("one", metadata={"accuracy": 0.5})
    task = site.task("two", keys={"cpus": TOO_MANY_CPUS}, metadata={"accuracy": 0.9})
    waiting = task.start()
    task.wait_for_line("has no node")
    site.kube("set", "resources", "deployment/web", "--requests=cpu=10m")
    error = waiting.exception(120)
    assert (error.reason, error.rolled_back) == ("Replaced", False)
    site.wait_for_answer("two")
    wait_until(lambda: site.hook.get_deployment("web").rolled_out, "the edit to roll out")
    with pytest.raises(AirflowSkipException, match=r"0\.7 against 0\.9"):
        site.deploy("three", metadata={"accuracy": 0.7}, **BETTER)


@pytest.mark.slow
def test_a_rollout_whose_deployment_is_deleted_says_so(site):
    waiting = (task := site.task("one", keys={"cpus": TOO_MANY_CPUS})).start()
    task.wait_for_line("has no node")
    site.delete()
    error = waiting.exception(120)
    assert (error.reason, error.rolled_back) == ("Deleted", False)
    assert "failed, a waiting run may have removed it and logged the cause" in error.summary


@pytest.mark.slow
def test_a_change_in_the_clusters_nodes_restarts_no_gpu_pod(site, monkeypatch):
    def deploy(version, *products):
        nodes = [NodeInfo({"nvidia.com/gpu.product": each}, {"nvidia.com/gpu": 8}) for each in products]
        monkeypatch.setattr(build, "read_inventory", AsyncMock(return_value=Inventory(nodes)))
        # The Deployment is scaled to 0, and no task waits for a pod, so these nodes need not exist.
        serving = {"autoscaler": "external"}
        site.deploy(version, serving=serving, keys={"accelerators": "H100:1"}, wait_for_completion=False)
        return json.dumps(site.deployment()["spec"]["template"])

    site.deploy("none", serving={"autoscaler": "external"}, wait_for_completion=False)
    site.kube("scale", "deployment/web", "--replicas=0")
    first = deploy("one", "NVIDIA-H100-FIRST")
    assert "NVIDIA-H100-FIRST" in first
    assert deploy("one") == deploy("one", "NVIDIA-H100-SECOND") == first
    # Any write to an annotation raises the generation, and the controller sees that a moment later.
    with monkeypatch.context() as patch:
        patch.setattr(DeploymentState, "is_observed", False)
        assert deploy("one", "NVIDIA-H100-THIRD") == first
    assert "NVIDIA-H100-SECOND" in deploy("two", "NVIDIA-H100-SECOND")


@pytest.mark.slow
def test_what_a_probe_prints_is_shown_without_secrets(site):
    probe = {"exec": {"command": ["sh", "-c", 'echo "no login with $KEY"; exit 1']}, "tcpSocket": None}
    keys = pod_config(containers=[{"startupProbe": probe}]) | {"secrets": {"KEY": "a-secret-key"}}
    task = site.task("one", "sleep 600", {"probe": {"startup_seconds": 3}}, keys, rollback=False)
    assert "no login with ***" in task.failure().summary
    assert "a-secret-key" not in json.dumps([task.log, task.xcoms, site.deployment()])


@pytest.mark.slow
def test_a_rollback_in_mid_rollout_keeps_the_secrets_of_pods_that_still_serve(site):
    serving = {"min_replicas": 2}
    site.deploy("one", serving=serving)
    good = set(site.kube.names("secrets"))

    def allow(pods):
        site.kube.patch("resourcequota", "q", {"spec": {"hard": {"pods": pods}}})
        wait_until(
            lambda: site.kube.get("resourcequotas")[0]["status"].get("hard") == {"pods": pods}, "quota"
        )

    site.kube("create", "quota", "q", "--hard=pods=3")
    allow("3")
    waiting = (task := site.task("two", HELD, serving)).start()
    task.wait_for_line("[replica 0] loading")
    allow("1")  # Neither version can get another pod, so the new pod has to keep serving.
    site.release()
    wait_until(lambda: len(site.pods_of("one")) == 1, "an old pod to stop")
    task.operator.on_kill()
    assert "told to stop" in str(waiting.exception(60))
    [spared] = set(site.kube.names("secrets")) - good
    assert spared.endswith("-scripts")
    site.kube("delete", "resourcequota", "q")
    site.wait_for_answer("one")
    site.deploy("one", serving=serving)
    assert set(site.kube.names("secrets")) == good


@pytest.mark.slow
def test_a_reply_that_is_lost_at_any_write_changes_nothing(site, proxy, connection):
    conn_id = connection(kube_config_secret=proxy.config, namespace=site.kube.namespace)
    count = itertools.count()
    proxy.lose_reply = lambda request: request.method != "GET" and next(count) % 2 == 0
    for revision in (1, 2):
        assert Task(conn_id, server(f"VERSION={revision}; {SERVE}")).run()["revision"] == revision
    error = Task(conn_id, server(cpus=TOO_MANY_CPUS), startup_timeout=1).failure()
    assert (error.reason, error.rolled_back) == ("Timeout", True)
    site.wait_for_answer("2")
    assert len(site.kube.names("secrets")) == 2 * 2


def test_a_spec_that_the_cluster_rejects_creates_nothing(site):
    with pytest.raises(SpecError, match="does not accept the Service web"):
        site.deploy(
            "one",
            serving={"service_annotations": {"service.beta.kubernetes.io/load-balancer-source-ranges": "x"}},
        )
    assert site.kube.names("deployments,secrets,services") == []
