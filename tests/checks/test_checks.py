"""Tests that KonduktorCheckOperator finds each thing that can be wrong, and that its remedy works."""

import os
import subprocess

import pytest
from aiohttp import web

from airflow_provider_konduktor import KonduktorCheckOperator
from airflow_provider_konduktor._core.checks.check import NAMES
from sandbox import programs
from sandbox.postgres import reserved_port
from sandbox.waiting import wait_until
from tests.support.accounts import Account
from tests.support.nodes import Run
from tests.support.proxy import kubeconfig_for, status


@pytest.fixture
def check(kube, connection):
    def run(account=None, require=(), **fields):
        source = {"kube_config_path": str((account or kube.account).kubeconfig)}
        conn_id = connection(
            **{"namespace": kube.namespace} | ({} if "kube_config_secret" in fields else source) | fields
        )
        return Run(KonduktorCheckOperator(task_id="check", konduktor_conn_id=conn_id, require=require))

    return run


def having(run, status):
    return sorted(name for name, each in run.report.items() if each["status"] == status)


def follow_remedy(kube, remedy):
    path = f"{programs.kubernetes() / 'bin'}{os.pathsep}{os.environ['PATH']}"
    env = {"KUBECONFIG": str(kube.kubeconfig), "PATH": path, "HOME": str(kube.kubeconfig.parent)}
    subprocess.run(["sh", "-c", remedy.partition("As an admin: ")[2]], env=env, check=True)


def test_a_working_cluster_passes_and_nothing_is_left_in_it(check, kube, s3, connection, loki):
    run = check(bucket=s3.url, storage_conn_id=connection(**s3.connection), **loki.fields)
    assert (run.error, sorted(run.report)) == (None, sorted(NAMES))
    assert having(run, "off") == ["may-change-nodes", "may-count-free-gpus", "may-run-probes", "queue"]
    assert having(run, "warning") == ["gpus", "log-store"]
    assert "gpus (warning): unlabelled nvidia.com/gpu: 8. No job can choose" in run.log
    assert (kube.names("jobsets,secrets,services"), s3.names()) == ([], ["konduktor-check"])
    assert check(require=["may-serve", "may-run-probes"]).error.startswith(
        "may-run-probes (off): To run Jobs"
    )


def test_each_missing_permission_is_named_and_the_remedy_grants_it(check, sandbox, kube):
    with sandbox.fresh_namespace() as home:
        account = Account(home, "new")
        kube("delete", "role", "airflow-konduktor-jobs")
        run = check(account)
        assert having(run, "failed") == ["may-run-jobs"]
        assert (
            "lacks the right to create, get, list, watch, patch, delete jobsets; list, watch pods;"
            in run.error
        )
        assert run.report["gpus"]["status"] == "off"
        follow_remedy(kube, run.report["may-run-jobs"]["remedy"])
        wait_until(lambda: not check(account).error, "the role to apply")
        patch = '-p=[{"op":"remove","path":"/rules/5"}]'
        remove_sixth_rule = "patch", "role", "airflow-konduktor-jobs", "--type=json", patch
        kube(*remove_sixth_rule)
        wait_until(lambda: "may-run-jobs" in having(check(account), "warning"), "the change to apply")
        assert "lacks the right to get jobs." in check(account).report["may-run-jobs"]["detail"]
        kube(*remove_sixth_rule)
        wait_until(lambda: "Kueue" in check(account).report["may-run-jobs"]["detail"], "the change to apply")
        assert "may-run-jobs" in having(check(account), "warning")
        assert "the right to get jobs; list, watch, patch workloads." in check(account, queue="q").error


@pytest.mark.slow
def test_the_queue_must_exist_and_be_active(check, queue):
    assert (
        check(queue=queue.name)
        .report["queue"]["detail"]
        .endswith("is active, with 0 admitted and 0 waiting.")
    )
    config = {"kubernetes": {"kueue": {"local_queue_name": "misspelt"}}}
    assert f"There is no LocalQueue {queue.name}/misspelt. Create it" in check(config=config).error
    queue.change({"stopPolicy": "Hold"})
    assert f"describe clusterqueue {queue.name}" in wait_until(
        lambda: check(queue=queue.name).error, "the hold"
    )


def test_a_bucket_that_cannot_be_written_and_a_bad_configuration_fail(check, s3, connection):
    run = check(bucket=s3.url, storage_conn_id=connection(**s3.buckets.aws_connection("reader")))
    assert (having(run, "failed"), "AccessDenied" in run.error) == (["bucket"], True)
    assert "no connection named absent" in check(bucket=s3.url, storage_conn_id="absent").error
    assert 'Did you mean "kubernetes"?' in check(config={"kubernets": {}}).report["configuration"]["detail"]


@pytest.mark.slow
def test_the_log_store_is_tried_through_the_proxy(check, victoria, kube, launch):
    job = launch("echo hello")
    victoria.wait_for(job.pod_name(0), "hello")
    assert check(log_store="victorialogs").report["log-store"]["status"] == "ok"
    run = check(Account(kube, "plain", "jobs"), log_store="victorialogs")
    assert having(run, "failed") == ["log-store"]
    assert "kubectl -n victoria-logs create rolebinding airflow-konduktor-log-store" in run.error


def is_trial(request):
    return "dryRun" in request.query


@pytest.mark.parametrize(
    ("which", "answer", "name", "words"),
    [
        (
            lambda request: "/jobset.x" in request.path,
            lambda: web.Response(status=404),
            "jobset-api",
            "Install the",
        ),
        (
            is_trial,
            lambda: web.json_response({"spec": {}}),
            "jobset-controller",
            "no controller serves its webhooks",
        ),
        (
            is_trial,
            lambda: status(400, 'unknown field "spec.a"'),
            "jobset-controller",
            "The JobSet controller is too old",
        ),
        (
            lambda request: "/kueue.x" in request.path,
            lambda: web.Response(status=404),
            "queue",
            "has no Kueue",
        ),
    ],
)
def test_a_cluster_component_that_is_missing_or_too_old_fails(check, proxy, which, answer, name, words):
    proxy.answer = lambda request: answer() if which(request) else None
    found = check(kube_config_secret=proxy.config, queue="q").report[name]
    assert (found["status"], words in f"{found['detail']} {found['remedy']}") == ("failed", True)


@pytest.mark.slow
def test_a_controller_that_is_down_fails(nodes):
    """A copy of the JobSet webhook, for this namespace only, points at a port where nothing listens."""
    nodes.account.grant(nodes.kube.namespace, "jobs")
    [real] = [
        each
        for each in nodes.kube.get("mutatingwebhookconfigurations")
        if each["metadata"]["name"] == "jobset"
    ]
    [hook] = [each for each in real["webhooks"] if each["rules"][0]["resources"] == ["jobsets"]]
    hook["clientConfig"]["url"] = hook["clientConfig"]["url"].replace(":9443", ":9")
    hook["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": nodes.kube.namespace}}
    path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
    nodes.kube.post(path, {"metadata": {"name": nodes.kube.namespace}, "webhooks": [hook]})
    error = wait_until(lambda: nodes.run(KonduktorCheckOperator).error, "the webhook to apply")
    nodes.kube.delete(f"{path}/{nodes.kube.namespace}")
    assert error.startswith("jobset-controller (failed): A webhook for JobSets does not answer.")
    assert error.endswith("kubectl -n jobset-system describe pods")


def test_with_no_api_server_no_other_check_runs(connection):
    with reserved_port() as port:
        conn_id = connection(kube_config_secret=kubeconfig_for(port))
        run = Run(KonduktorCheckOperator(task_id="check", konduktor_conn_id=conn_id))
    assert list(run.report) == ["server"]
    assert run.error.startswith(f"server (failed): No answer from the API server at http://127.0.0.1:{port}")
