"""Tests KonduktorHook against the sandbox cluster."""

import base64
import itertools
import json
import sys
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
import yaml

from airflow_provider_konduktor import ClusterError, KonduktorHook, KonduktorServeDeleteOperator
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.accounts import Account
from tests.support.following import complete, unmanaged
from tests.support.jobs import HOLD, Job, pod_config, task
from tests.support.proxy import status
from tests.support.servers import CRASH, Site


@pytest.mark.slow
def test_a_pod_that_has_not_started_has_an_empty_log(hook, launch, kube):
    waiting = {"name": "wait", "image": "busybox:1.37", "command": ["sleep", "999"]}
    job = launch("echo hi", **pod_config(initContainers=[waiting]))
    wait_until(lambda: any(pod["status"].get("containerStatuses") for pod in kube.get("pods")), "a status")
    assert hook.logs(job.name) == []


def test_the_hook_launches_inspects_and_deletes_a_job(hook, launch, kube):
    job = launch("seq 3; sleep 999", num_nodes=2, labels={"team": "a"})
    wait_until(lambda: hook.get_job(job.name).state == "Running", "the job to run")
    job.wait_for_line("3", 1)
    assert hook.logs(job.name, rank=1, tail=2) == ["2", "3"]
    assert [each.ref for each in hook.list_jobs(label_selector="team=a")] == [job.ref]
    assert hook.list_jobs(label_selector="team=b") == []
    with pytest.raises(TimeoutError):
        hook.wait(job.name, timeout=0.5)
    hook.delete(job.name, uid="another")
    assert hook.get_job(job.name).state == "Running"
    hook.delete(job.name)
    assert (hook.get_job(job.name), kube.names("pods")) == (None, [])
    kube.wait_until_empty()


def test_get_conn_is_an_official_client(hook, kube):
    from kubernetes.client import CoreV1Api

    kube("create", "secret", "generic", "ours", "--from-literal=a=1")
    assert CoreV1Api(hook.get_conn()).read_namespaced_secret("ours", kube.namespace).data == {"a": "MQ=="}


@pytest.mark.slow
def test_a_kubernetes_connection_works_and_its_context_gives_the_namespace(kube, connection):
    config = kube.config()
    config["contexts"][0]["context"]["namespace"] = kube.namespace
    hook = KonduktorHook(connection("kubernetes", kube_config=yaml.safe_dump(config)))
    assert hook.wait(hook.launch(task("true")).name, timeout=120).namespace == kube.namespace


def test_no_connection_means_the_default_kubeconfig(kube, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kube.account.kubeconfig))
    assert KonduktorHook(None).test_connection()[0]


def test_the_connections_defaults_reach_the_job(kube, connection):
    extra = {"namespace": kube.namespace, "queue": "q", "image": "busybox:1.37", "image_pull_auth": "a,b"}
    KonduktorHook(connection(kube_config_path=str(kube.account.kubeconfig), **extra)).launch({"run": "true"})
    [jobset] = kube.get("jobsets")
    pod = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    assert jobset["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "q"
    assert (pod["containers"][0]["image"], pod["imagePullSecrets"]) == (
        "busybox:1.37",
        [{"name": "a"}, {"name": "b"}],
    )


@pytest.fixture
def token(kube):
    """Return the token of a service account that has only the Role for jobs."""
    return Account(kube, "airflow", "jobs").token


def as_user(kube, connection, user):
    return KonduktorHook(connection(kube_config_secret=kube.config_as(user), namespace=kube.namespace))


@pytest.mark.slow
def test_the_role_for_jobs_is_enough_by_itself(kube, connection, token, queue, tmp_path):
    hook = as_user(kube, connection, {"token": token})
    hook._log = Mock()
    for keys in ({}, queue.keys() | {"cpus": "5m+"}):
        name = hook.launch(
            task(f"echo hi; {HOLD}", num_nodes=2, workdir=str(tmp_path), secrets={"A": "hidden"}, **keys)
        ).name
        hook.suspend(name)
        hook.resume(name)
        job = Job(hook, kube, hook.get_job(name).ref)
        wait_until(lambda name=name: hook.get_job(name).state == "Running", "the job to run")
        for rank in range(2):
            job.release(rank, job.attempt())
        hook.wait(name, log_ranks="all", timeout=120)
        assert hook.logs(name) == ["hi"]
        hook.delete(name)
    kube.wait_until_empty()
    assert "[rank 1] hi" in str(hook.log.mock_calls)
    assert "answered 403" not in str(hook.log.mock_calls)


@pytest.mark.slow
def test_serving_needs_no_cluster_wide_permission(kube, connection):
    token = Account(kube, "airflow", "jobs", "serving").token
    site = Site(kube, as_user(kube, connection, {"token": token}).konduktor_conn_id)
    scaled = {"min_replicas": 1, "max_replicas": 2, "service_type": "LoadBalancer"}
    assert site.task("one", serving=scaled, startup_timeout=None, wait_for_completion=False).run()
    assert site.task("two", CRASH).failure().last_lines == ["no such model"]
    assert site.deploy("three")["replicas"] == site.hook.get_deployment("web").ready_replicas == 1
    KonduktorServeDeleteOperator(task_id="delete", name="web", konduktor_conn_id=site.conn_id).execute({})
    assert kube.names("deployments,horizontalpodautoscalers,pods,secrets,services") == []


def test_a_refused_job_names_the_permission_and_leaves_nothing(kube, connection, token):
    kube(
        "patch", "role", "airflow-konduktor-jobs", "--type=json", '-p=[{"op": "remove", "path": "/rules/0"}]'
    )
    hook = as_user(kube, connection, {"token": token})
    wait_until(lambda: not hook.test_connection()[0], "the change to apply")
    with pytest.raises(ClusterError, match='cannot create resource "jobsets"'):
        hook.launch(task("true", num_nodes=2))
    assert kube.names("secrets,services") == []


def plugin(runs, token):
    """Return a kubeconfig user with an exec plugin that appends an x to the file `runs` each time it runs.

    `token` is shell code, so it can depend on that file.
    """
    version = "client.authentication.k8s.io/v1"
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "%s"}})
    script = f"printf '{answer}' {token}; printf x >> {runs}"
    return {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script]}}


def test_the_exec_plugin_runs_once_for_all_of_a_hooks_methods(kube, connection, token, tmp_path, monkeypatch):
    monkeypatch.setattr(timings, "token_check_interval", 0)
    hook = as_user(kube, connection, plugin(runs := tmp_path / "runs", token))
    job = Job(hook, kube, hook.launch(task("echo hello")))
    job.wait()
    assert (hook.logs(job.name), len(hook.list_jobs())) == (["hello"], 1)
    hook.delete(job.name)
    assert runs.read_text() == "x"


def test_a_rejected_token_reruns_the_exec_plugin_once_for_all_monitors(kube, token, start, tmp_path):
    runs = tmp_path / "runs"
    config = kube.config_as(plugin(runs, f"$([ -e {runs} ] && echo {token} || echo expired)"))
    refs = [unmanaged(kube, f"job-{number}") for number in range(10)]
    followers = [start(ref, config) for ref in refs]
    for ref, follower in zip(refs, followers, strict=True):
        complete(kube, ref.name)
        assert follower.outcome().failure is None
    assert runs.read_text() == "xx"


def test_connections_with_different_credentials_do_not_share_an_informer(kube, token, start):
    kube("create", "serviceaccount", "stranger")
    ref = unmanaged(kube, "job")
    allowed = start(ref, kube.config_as({"token": token}))
    wait_until(lambda: allowed.position.progress.attempt == 0, "the first to see the job")
    stranger = start(ref, kube.config_as({"token": kube("create", "token", "stranger").strip()}))
    with pytest.raises(ClusterError, match=f"serviceaccount:{kube.namespace}:stranger.* cannot list"):
        stranger.outcome()
    complete(kube, "job")
    assert allowed.outcome().failure is None


@pytest.mark.parametrize("chosen", [True, False])
def test_in_a_pod_its_service_account_is_used(kube, connection, token, tmp_path, monkeypatch, chosen):
    cluster = kube.config()["clusters"][0]["cluster"]
    files = {
        "kubernetes.config.incluster_config.SERVICE_TOKEN_FILENAME": token.encode(),
        "kubernetes.config.incluster_config.SERVICE_CERT_FILENAME": base64.b64decode(
            cluster["certificate-authority-data"]
        ),
        "airflow_provider_konduktor._core.kube.credentials.ACCOUNT_NAMESPACE": kube.namespace.encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        monkeypatch.setattr(name, tmp_path / name)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(cluster["server"]).port))
    works, text = KonduktorHook(connection(in_cluster=chosen)).test_connection()
    assert works, text
    assert text.splitlines()[0].endswith(f"{kube.namespace}:airflow, for the namespace {kube.namespace}.")


def test_an_api_server_with_an_untrusted_certificate_is_refused_at_once(kube, connection):
    config = kube.config()
    del config["clusters"][0]["cluster"]["certificate-authority-data"]
    with pytest.raises(ClusterError, match=r"Cannot use the API server at .*certificate verify failed"):
        KonduktorHook(connection(kube_config_secret=json.dumps(config))).list_jobs()


def test_a_lost_reply_to_each_create_still_makes_one_job(kube, proxied_hook, proxy):
    lose = itertools.cycle([True, False])

    def first_of_each(request):
        return request.method == "POST" and next(lose)

    proxy.lose_reply = first_of_each
    ref = proxied_hook.launch(task("true", num_nodes=2))
    assert [method for method, _ in proxy.requests].count("POST") == 8
    assert kube.names("jobsets") == [ref.name]
    assert proxied_hook.wait(ref.name, timeout=120).state == "Completed"
    assert {item["metadata"]["ownerReferences"][0]["uid"] for item in kube.get("secrets,services")} == {
        ref.uid
    }


@pytest.mark.parametrize("read", ["answered", "unanswered"])
def test_a_job_keeps_its_secrets_when_its_retried_create_is_refused(
    kube, proxied_hook, proxy, monkeypatch, read
):
    def creates_jobset(request):
        return request.method == "POST" and request.path.endswith("/jobsets")

    def after_the_first_create(request):
        if not any(method == "POST" and path.endswith("/jobsets") for method, path in proxy.succeeded):
            return None
        if creates_jobset(request):
            return status(403, "exceeded quota: team")
        return status(503) if read == "unanswered" and "/jobsets/" in request.path else None

    proxy.lose_reply, proxy.answer = creates_jobset, after_the_first_create
    monkeypatch.setattr(timings, "api_retry_timeout", 5)
    with pytest.raises(ClusterError, match="exceeded quota"):
        proxied_hook.launch(task("true"))
    [name] = kube.names("jobsets")
    assert kube.names("secrets") == [f"{name}-scripts"]


def test_an_object_that_is_not_ours_is_never_touched(hook, kube, monkeypatch):
    monkeypatch.setattr("airflow_provider_konduktor._runtime.launch.direct.new_token", lambda: "fixed")
    kube("create", "secret", "generic", "job-a4c9737956-scripts", "--from-literal=theirs=1")
    before = kube.get("secrets")
    with pytest.raises(ClusterError, match="exists, and it is not this task's"):
        hook.launch(task("true"))
    assert (kube.get("secrets"), kube.names("jobsets")) == (before, [])


def test_a_cluster_without_jobset_says_to_install_it(kube, connection, monkeypatch):
    # This connects as admin, because the Role does not cover the made-up API group below.
    hook = KonduktorHook(connection(kube_config_path=str(kube.kubeconfig), namespace=kube.namespace))
    monkeypatch.setitem(
        sys.modules["airflow_provider_konduktor._core.kube.client"].API_PATHS,
        "JobSet",
        "/apis/absent.invalid/v1",
    )
    with pytest.raises(ClusterError, match=r"no JobSet API\. Install the JobSet controller"):
        hook.launch(task("true"))
    assert kube.names("secrets") == []
