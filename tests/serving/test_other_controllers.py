"""Tests a server among objects that others manage: manifests, takeovers, autoscalers and load balancers."""

import json

import pytest
import yaml

from airflow_provider_konduktor import RolloutFailed, SpecError
from airflow_provider_konduktor._core.jobs.actions.orphans import find_job_resources
from airflow_provider_konduktor._core.manifests.metadata import LAST_APPLIED
from airflow_provider_konduktor._runtime.connection.session import open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from sandbox.waiting import wait_until
from tests.support.servers import CRASH, HELD, SERVE, Task, manifest, service

SCALED = {"min_replicas": 1, "max_replicas": 3}
SMALL = {"cpus": "10m+"}


def test_a_manifest_is_served_with_its_service_and_rolled_back(site, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "a-secret-token")

    def task(deployment, *others, **arguments):
        text = yaml.safe_dump_all([*others, deployment])
        return Task(site.conn_id, text, secret_envs={"TOKEN": "variable:token"}, **arguments)

    first = task(manifest("one"), service("front"), envs={"VERSION": "from envs"}).run()
    assert first["endpoint"] == f"http://front.{site.kube.namespace}.svc:80"
    site.wait_for_answer("from envs", first["endpoint"])
    assert site.shell(site.pod_names()[0], "echo $TOKEN") == "a-secret-token"
    versions = site.versions()
    assert task(manifest("one"), service("front"), envs={"VERSION": "from envs"}).run() == first
    assert site.versions() == versions

    bad = manifest("two")
    container = bad["spec"]["template"]["spec"]["containers"][0]
    container["command"][2] = f"echo $TOKEN; {CRASH}"
    assert task(bad, service("other")).failure().last_lines == ["***", "no such model"]
    assert site.kube.names("services") == ["front"]
    container["env"] *= 2
    with pytest.raises(SpecError, match="duplicate entries"):
        task(bad).run()

    recreated = manifest("three")
    recreated["spec"]["strategy"] = {"type": "Recreate"}
    task(recreated, service("other")).run()
    assert site.kube.names("services") == ["other"]
    site.wait_for_answer("three")

    moved = yaml.safe_load(yaml.safe_dump([manifest("four"), service("other")]).replace("8000", "9000"))
    (moving := task(*moved)).run()
    assert "Requests may fail" in moving.wait_for_line("The Service other does not fit the new pods' port")


@pytest.mark.slow
def test_a_takeover_needs_take_over_and_can_be_rolled_back(site):
    site.kube.create(service())
    with pytest.raises(SpecError, match="A Service named web exists, and is not this server's"):
        site.deploy("ours")
    uid = site.kube("create", "configmap", "app", "--output=jsonpath={.metadata.uid}")
    metadata = {
        "name": "web",
        "finalizers": ["test.invalid/keep"],
        "ownerReferences": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "app", "uid": uid}],
    }
    site.kube("apply", "--filename=-", stdin=json.dumps(manifest("theirs") | {"metadata": metadata}))

    def ownership():
        live = site.kube.request("GET", "deployments", "web").json()["metadata"]
        managers = {each["manager"] for each in live["managedFields"]}
        return live["finalizers"], live["ownerReferences"], live["annotations"].get(LAST_APPLIED), managers

    assert site.sense().xcom_value == {
        "name": "web",
        "namespace": site.kube.namespace,
        "endpoint": f"http://web.{site.kube.namespace}.svc:80",
        "revision": 1,
        "replicas": 1,
        "metadata": {},
        "resources": None,
        "canary": None,
    }
    theirs, versions = site.pod_names(), site.versions()
    for attempt in (lambda: site.deploy("ours"), site.delete):
        with pytest.raises(SpecError, match="was not made by this provider"):
            attempt()
    assert site.versions() == versions

    before = ownership()
    other = manifest("ours", "other") | {"metadata": {"name": "web"}}
    with pytest.raises(SpecError, match="field is immutable"):
        Task(site.conn_id, yaml.safe_dump(other), take_over=True).run()
    assert ownership() == before
    assert site.task("ours", CRASH, take_over=True).failure().rolled_back
    wait_until(lambda: site.pod_names() == theirs, "the rollback")
    assert ownership() == before
    assert site.versions()["services", "web"] == versions["services", "web"]
    with pytest.raises(SpecError, match="was not made by this provider"):
        site.deploy("ours")

    endpoint = site.deploy("ours", take_over=True)["endpoint"]
    site.wait_for_answer("ours", endpoint)
    assert ownership()[:3] == (*before[:2], None)
    site.kube.patch("deployment", "web", {"metadata": {"finalizers": None}})
    assert [each["name"] for each in site.deployment()["spec"]["template"]["spec"]["containers"]] == [
        "konduktor-container"
    ]
    assert [each["port"] for each in site.kube.get("services")[0]["spec"]["ports"]] == [8000]
    with pytest.raises(SpecError, match="belongs to the DAG retrain"):
        site.deploy("ours", dag_id="other")
    pods = site.pod_names()
    site.deploy("ours", dag_id="other", take_over=True)
    site.deploy("ours", dag_id="other")
    assert site.pod_names() == pods


def test_another_airflow_is_refused_and_cleanup_leaves_a_server_alone(site, monkeypatch):
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__INSTALLATION_ID", "staging")
    site.deploy("one")
    with open_session(load_settings(site.conn_id)) as session:
        assert session.call(find_job_resources, site.kube.namespace, "staging") == ([], [])
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__INSTALLATION_ID", "production")
    with pytest.raises(SpecError, match="another Airflow, whose installation_id is staging"):
        site.deploy("two")


@pytest.mark.slow
def test_a_redeploy_and_its_rollback_keep_the_autoscalers_replica_count(site):
    assert site.deploy("one", serving=SCALED, keys=SMALL)["replicas"] == 1
    [hpa] = site.kube.get("horizontalpodautoscalers")
    assert (hpa["metadata"]["name"], hpa["spec"]["minReplicas"], hpa["spec"]["maxReplicas"]) == (
        "web-hpa",
        1,
        3,
    )
    # The sandbox has no metrics, but the real HPA controller still scales up to minReplicas.
    site.kube.patch("hpa", "web-hpa", {"spec": {"minReplicas": 2}})
    wait_until(lambda: site.deployment()["spec"]["replicas"] == 2, "the autoscaler")
    with site.kube.history("deployments") as changes:
        assert site.deploy("two", serving=SCALED, keys=SMALL)["replicas"] == 2
        site.task("bad", serving=SCALED, keys={"cpus": "4000+"}, startup_timeout=1).failure()
        site.deploy("two", serving={"autoscaler": "external"}, keys=SMALL)
    assert {each["object"]["spec"]["replicas"] for each in changes} == {2}
    assert site.kube.names("horizontalpodautoscalers") == []
    assert site.deploy("two", keys=SMALL)["replicas"] == 1


@pytest.mark.slow
def test_a_fixed_replica_count_is_restored_after_the_previous_autoscaler_changed_it(site):
    site.deploy("one", serving=SCALED, keys=SMALL)
    waiting = (task := site.task("two", HELD, keys=SMALL)).start()
    task.wait_for_line("[replica 0] loading")
    site.kube("scale", "deployment/web", "--replicas=2")  # The autoscaler would do this under load.

    def is_done():
        for name in site.pod_names():
            site.shell(name, "touch /konduktor/output/go")
        return waiting.done()

    wait_until(is_done, "the rollout", every=0.5)
    assert (waiting.result()["replicas"], site.deployment()["spec"]["replicas"]) == (1, 1)


@pytest.mark.slow
def test_an_object_that_someone_makes_during_a_rollout_is_not_taken_over(site):
    site.deploy("one", keys=SMALL)
    waiting = (task := site.task("two", HELD, SCALED, SMALL)).start()
    task.wait_for_line("[replica 0] loading")
    site.kube("autoscale", "deployment/web", "--name=web-hpa", "--max=7")
    site.release()
    error = waiting.exception(120)
    assert (error.reason, error.rolled_back) == ("Refused", True)
    assert "named web-hpa exists, and is not this server's" in error.summary
    assert site.kube.get("horizontalpodautoscalers")[0]["spec"]["maxReplicas"] == 7
    site.wait_for_answer("one")


@pytest.mark.slow
def test_a_deploy_waits_for_a_service_that_is_still_being_deleted(site):
    site.deploy("one")
    site.kube.patch("service", "web", {"metadata": {"finalizers": ["test.invalid/balancer"]}})
    site.delete()
    waiting = (task := site.task("two")).start()
    task.wait_for_line("The Service web is being deleted, and is held by the finalizer test.invalid/balancer")
    site.kube.patch("service", "web", {"metadata": {"finalizers": None}})
    site.wait_for_answer("two", waiting.result(120)["endpoint"])


@pytest.mark.slow
def test_it_waits_for_the_address_of_a_load_balancer_and_finds_that_of_a_node_port(site):
    endpoint = site.deploy("one", serving={"service_type": "NodePort"})["endpoint"]
    assert endpoint.endswith(f":{site.kube.get('services')[0]['spec']['ports'][0]['nodePort']}")
    site.wait_for_answer("one", endpoint)
    balanced = {"service_type": "LoadBalancer"}
    error = site.task("one", serving=balanced, startup_timeout=1).failure()
    assert (error.reason, error.rolled_back) == ("NoAddress", False)
    task = site.task("one", serving=balanced)
    waiting = task.start()
    task.wait_for_line("Waiting for the address of the Service web")
    ingress = {"loadBalancer": {"ingress": [{"hostname": "web.test.invalid"}]}}
    site.kube.patch("service", "web", {"status": ingress}, "--subresource=status")
    assert waiting.result(60)["endpoint"] == "http://web.test.invalid:8000"
    assert site.deploy("one")["endpoint"].endswith(".svc:8000")


def test_the_sensor_does_not_count_old_pods_as_new_ones(site):
    site.kube.create(manifest("one"))
    assert site.sense().is_done
    never_ready = manifest("two", port=1)
    site.kube.patch("deployment", "web", {"spec": never_ready["spec"]})
    assert not site.sense(mode="reschedule").is_done
    assert "0 of 1 new pods are ready." in site.sensed
    found = site.hook.get_deployment("web")
    assert (found.ready_replicas, found.rolled_out) == (1, False)
    site.kube.patch("deployment", "web", {"spec": {"progressDeadlineSeconds": 1}})
    with pytest.raises(RolloutFailed, match=r"has timed out progressing\. 0 of 1 new pods are ready"):
        site.sense()


@pytest.mark.slow
def test_kueue_admits_the_pods_of_a_server_that_names_a_queue(site, queue):
    def task(version, run=SERVE, rollout="surge"):
        return site.task(version, run, {"rollout": rollout}, queue.keys())

    first = task("one").run()
    pods, versions = site.pod_names(), site.versions()
    assert len(site.kube.get("workloads")) == 1
    # Kueue's webhook has added to the template. That must not count as a change or as a manual edit.
    assert (task("one").run(), site.versions(), site.pod_names()) == (first, versions, pods)

    held = task("two")
    waiting = held.start()
    assert "set serving.rollout to replace" in held.wait_for_line("scheduling gate kueue.x-k8s.io/admission")
    queue.change(queue.quota("20m"))
    assert waiting.result(120)["revision"] == 2
    good = site.pod_names()
    assert task("three", CRASH).failure().rolled_back
    wait_until(lambda: site.pod_names() == good, "the rollback")

    # Kueue does not let a Deployment with ready pods leave its queue.
    with pytest.raises(SpecError, match="queue-name"):
        site.deploy("four")
    site.wait_for_answer("two")
    site.delete()
    assert site.kube.names("pods") == []
