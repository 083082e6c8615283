"""Tests KonduktorSecretOperator, and the jobs that use its Secrets."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from airflow.sdk import DAG
from airflow.sdk._shared.secrets_masker import redact

from airflow_provider_konduktor import (
    ClusterError,
    KonduktorLaunchOperator,
    KonduktorSecretOperator,
    SecretError,
    SpecError,
    render,
)
from airflow_provider_konduktor._core.jobs.actions.submit import submit
from airflow_provider_konduktor._runtime.connection.session import open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Job, driver_and_workers, pod_config, pod_of, task
from tests.support.proxy import status

NONROOT = "sandbox.invalid/busybox-nonroot:1"


@pytest.fixture
def write(hook, tmp_path):
    dag = DAG("secrets")
    dag.fileloc = str(tmp_path / "dag.py")

    def write(name, data, kind="env"):
        arguments = {"name": name, "data": data, "kind": kind, "konduktor_conn_id": hook.konduktor_conn_id}
        operator = KonduktorSecretOperator(task_id="write", **arguments)
        operator.get_dag = lambda: dag
        return operator.execute({"ti": None})

    return write


def data_of(kube, name):
    data = kube.request("GET", "secrets", name).json().get("data", {})
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def test_many_writers_of_one_new_secret_lose_no_key(write, kube, monkeypatch):
    for index in range(24):
        monkeypatch.setenv(f"AIRFLOW_VAR_V{index}", f"value-{index}")
    with ThreadPoolExecutor(24) as pool:
        answers = list(
            pool.map(lambda index: write("shared", {f"K{index}": f"variable:v{index}"}), range(24))
        )
    assert answers == [{"name": "shared", "namespace": kube.namespace}] * 24
    write("shared", {"K0": None, "K1": "variable:v2"})
    assert data_of(kube, "shared") == {f"K{index}": f"value-{index}" for index in range(2, 24)} | {
        "K1": "value-2"
    }


def test_a_job_gets_the_three_kinds_of_secret_that_it_names_and_no_other(
    write, launch, kube, tmp_path, connection
):
    (tmp_path / "keys/deep").mkdir(parents=True)
    for name, text in (("token", "from a file\n"), ("keys/deep/a b", "zipped\n"), ("key", "git\r\nkey")):
        (tmp_path / name).write_bytes(text.encode())
    db = connection("generic", password="pa$$word")
    write("variables", {"A": "file:token", "B": f"connection:{db}.password", "C": "file:token"})
    write("files", {"token.txt": "file:token", "payload.zip": "file:keys"}, "default")
    write("git", {"gitkey": "file:key"}, "git-ssh")
    write("unnamed", {"D": "file:token"})
    run = """
        echo "$A|$B|$C|$D|$E"; cd $KONDUKTOR_DEFAULT_SECRETS; cat files/token.txt 'files/deep/a b'; ls . files
        set -- $GIT_SSH_COMMAND; stat -c '%a %u' $3 files/token.txt; cat $3
    """
    job = launch(
        run, secrets=["variables", "files", "git", {"E": 1.5}], envs={"A": "", "C": "mine"}, image_id=NONROOT
    )
    job.wait()
    assert job.log(0) == [
        "from a file|pa$$word|mine||1.5",
        *("from a file", "zipped", ".:", "files", "", "files:", "deep", "token.txt"),
        *("600 4321", "600 4321", "git", "key"),
    ]
    assert job.hook.logs(job.name)[:3] == ["***|***|mine||1.5", "***", "***"]
    job.hook.delete(job.name)
    assert kube.names("secrets") == ["files", "git", "unnamed", "variables"]


@pytest.mark.parametrize(
    ("name", "data", "kind", "message"),
    [
        ("a", {"A": "hunter2-canary"}, "env", 'data.A must say where the value is kept, such as "variable:'),
        ("a", {"a-b": "file:token"}, "env", "data has a key that cannot name a variable"),
        ("a", {"A": "file:/etc/passwd"}, "env", "data.A is /etc/passwd, which is outside the DAG bundle"),
        ("a", {"a": "file:."}, "default", "data.a is a folder. Give it as the key payload.zip"),
        ("a", {"a": "file:large"}, "default", "data.a is over the limit of a Secret, 1 MiB"),
        ("a", {"id_rsa": "file:token"}, "git-ssh", "has the keys gitkey and known_hosts"),
        ("theirs", {"A": "file:token"}, "env", "The Secret theirs exists and is not one of Konduktor's"),
        (
            "ours",
            {"a": "file:token"},
            "default",
            "The Secret ours exists and is of the kind env, not default",
        ),
    ],
)
def test_an_invalid_write_names_its_cause_and_changes_nothing(
    write, kube, tmp_path, name, data, kind, message
):
    (tmp_path / "token").write_text("text")
    (tmp_path / "large").write_bytes(bytes(2**20 + 1))
    kube.request("POST", "secrets", body={"metadata": {"name": "theirs"}})
    write("ours", {"B": "file:token"})
    with pytest.raises(SpecError) as caught:
        write(name, data, kind)
    assert (message in str(caught.value), "canary" in str(caught.value)) == (True, False), caught.value
    assert {each: data_of(kube, each) for each in kube.names("secrets")} == {
        "theirs": {},
        "ours": {"B": "text"},
    }


def test_a_missing_secret_is_named_before_anything_is_made(hook, kube, connection):
    kube.request("POST", "secrets", body={"metadata": {"name": "theirs"}, "stringData": {"a": "1"}})
    db = connection("generic")
    for reference, message in {
        "variable:none": "secret_envs.A needs the Airflow variable none, and there is none.",
        "connection:none.password": "secret_envs.A needs the connection none, and there is none.",
        f"connection:{db}.extra.k": f"needs the extra.k of the connection {db}, which has none.",
        "secret:none/a": f"There is no Secret {kube.namespace}/none.",
        "secret:theirs/b": "/theirs has no key b. It has a.",
    }.items():
        with pytest.raises(SecretError) as caught:
            hook.launch(task("true"), secret_envs={"A": reference})
        assert message in str(caught.value)
    assert kube.names("jobsets,secrets,services") == ["theirs"]


def login_of(kube, job):
    config = json.loads(data_of(kube, f"{job}-registry")[".dockerconfigjson"])
    return {server: base64.b64decode(each["auth"]).decode() for server, each in config["auths"].items()}


def test_a_registrys_login_from_any_source_is_a_pull_secret_and_never_reaches_the_pod(
    launcher, kube, monkeypatch
):
    user, password = "SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD"
    monkeypatch.setenv("AIRFLOW_VAR_REGISTRY", "pa$$word")
    kube.request(
        "POST", "secrets", body={"metadata": {"name": "login"}, "stringData": {password: "pa$$word"}}
    )
    sources = [
        {"envs": {user: "robot", password: "pa$$word"}},
        {"secrets": {password: "pa$$word"}},
        {"secrets": ["login"]},
        {"secret_envs": {password: "variable:registry"}},
        {"secret_envs": {password: f"secret:login/{password}"}},
        pod_config(containers=[{"envFrom": [{"secretRef": {"name": "login"}}]}]),
    ]
    launch = launcher(image_pull_auth="theirs")
    jobs = [
        launch("env | grep 'SKYPILOT_DOCKER.*=.' || true", **{"envs": {user: "robot"}} | each)
        for each in sources
    ]
    for job in jobs:
        job.wait()
        assert job.log(0) == []
        assert job.pod(0)["spec"]["imagePullSecrets"] == [
            {"name": "theirs"},
            {"name": f"{job.name}-registry"},
        ]
        assert login_of(kube, job.name) == {"https://index.docker.io/v1/": "robot:pa$$word"}
    assert "pa$" not in str(kube.get("jobsets,pods"))
    owned = [
        each["metadata"].get("ownerReferences")
        for each in kube.get("secrets")
        if each["metadata"]["name"] != "login"
    ]
    assert [len(each) for each in owned] == [1] * 2 * len(sources)


@pytest.mark.slow
def test_a_manifest_gets_secret_envs_and_a_login_and_no_secret_is_ever_listed(
    kube, proxy, proxied_hook, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "canary-token")
    proxied_hook._log = Mock()
    secret_envs = {"TOKEN": "variable:token", "SKYPILOT_DOCKER_PASSWORD": "variable:token"}
    manifest = driver_and_workers("theirs", 'echo "$TOKEN ${#TOKEN} [$SKYPILOT_DOCKER_PASSWORD]"', HOLD)
    ref = proxied_hook.launch(manifest, envs={"SKYPILOT_DOCKER_USERNAME": "u"}, secret_envs=secret_envs)
    job = Job(proxied_hook, kube, ref)
    job.wait()
    assert proxied_hook.logs(job.name) == ["*** 12 []"]
    assert pod_of(kube.get("jobsets")[0], 1)["imagePullSecrets"] == [{"name": f"{job.name}-registry"}]

    proxy.answer = lambda request: (
        status(403, "it cannot get resource secrets") if "/secrets/" in request.path else None
    )
    with pytest.raises(ClusterError, match="Add that permission to Airflow's Role"):
        proxied_hook.logs(job.name)
    proxied_hook.delete(job.name)
    kube.wait_until_empty()
    assert not [
        path
        for method, path in proxy.requests
        if method == "GET" and path.partition("?")[0].endswith("/secrets")
    ]


def test_a_refusal_that_quotes_a_secret_does_not_show_it(kube, proxy, proxied_hook):
    quoted = f"denied: canary-token {base64.b64encode(b'canary-token').decode()}"
    secrets = iter([None, status(403, quoted)])
    proxy.answer = lambda request: (
        next(secrets) if (request.method, request.path[-8:]) == ("POST", "/secrets") else None
    )
    with pytest.raises(ClusterError, match=r"denied: \*\*\* \*\*\*$"):
        proxied_hook.launch(task("true", secrets={"TOKEN": "canary-token"}))
    assert kube.names("secrets,services") == []


@pytest.mark.slow
def test_a_secret_that_changes_between_two_pods_is_masked_in_both(write, launch, kube, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_OLD", "canary-old")
    monkeypatch.setenv("AIRFLOW_VAR_NEW", "canary-new")
    write("shared", {"TOKEN": "variable:old"})
    job = launch(f"echo $TOKEN; {HOLD}", secrets=["shared"], job_config={"completions": 2})
    job.hook._log = log = Mock()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(job.hook.wait, job.name, log_ranks="all")
        wait_until(lambda: "***" in str(log.mock_calls), "the first pod's line")
        write("shared", {"TOKEN": "variable:new"})
        for rank in range(2):
            job.release(rank)
        waiting.result()
    assert job.log(1) == ["canary-new"]
    assert (str(log.mock_calls).count("***") >= 2, "canary" in str(log.mock_calls)) == (True, False)


@pytest.mark.slow
def test_a_secret_that_a_pod_config_or_a_manifest_uses_is_masked(hook, kube, launch):
    for name in ("one", "all"):
        kube.request(
            "POST", "secrets", body={"metadata": {"name": name}, "stringData": {"B": f"canary-{name}"}}
        )
    variables = {
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "one", "key": "B"}}}],
        "envFrom": [{"secretRef": {"name": "all"}}],
    }
    manifest = driver_and_workers("theirs", "echo $A $B", "true")
    pod_of(manifest)["containers"][0] |= variables
    for name in (launch("echo $A $B", **pod_config(containers=[variables])).name, hook.launch(manifest).name):
        hook.wait(name, timeout=180)
        assert hook.logs(name) == ["*** ***"]


def test_masking_a_common_word_corrupts_neither_longer_result_keys_nor_result_frames(launch):
    run = """printf '%3000s{"train_loss": 1, "train": "a train"}' "" > $KONDUKTOR_OUTPUT_DIR/result.json"""
    job = launch(run, secrets={"A": "train", "B": "konduktor"})
    assert job.wait().result == {"train_loss": 1, "***": "a ***"}
    assert job.hook.logs(job.name) == []


def test_a_login_renames_only_a_task_files_image_and_goes_to_one_registry():
    login = {"SKYPILOT_DOCKER_USERNAME": "u", "SKYPILOT_DOCKER_PASSWORD": "p"}
    server, manifest = {"SKYPILOT_DOCKER_SERVER": "r.example"}, driver_and_workers("a", "a", "a")
    pod_of(manifest, 1)["containers"][0]["image"] = "r.example/trainer"

    def images(spec, envs):
        return re.findall(r"'image': '([^']*)'", str(render(spec, envs=envs)[-1]))

    assert images(task("a", image_id="trainer"), login | server) == ["r.example/trainer"]
    assert images(manifest, login | server) == ["busybox:1.37", "r.example/trainer"]
    with pytest.raises(SecretError, match=r"from docker\.io and r\.example\. Set SKYPILOT_DOCKER_SERVER"):
        images(manifest, login)


def test_a_secret_left_by_an_unfinished_try_is_deleted_with_the_job(hook, kube):
    first, second = (render(task("true", secrets=each)) for each in ({"A": "value"}, {}))
    for item in (*first, *second):
        item["metadata"]["namespace"] = kube.namespace
    name = second[-1]["metadata"]["name"]
    mark = {"metadata": first[0]["metadata"] | {"name": f"{name}-pending"}, "spec": {"clusterIP": "None"}}
    kube.request("POST", "services", body=mark).raise_for_status()
    kube.request("POST", "secrets", body=first[1]).raise_for_status()
    with open_session(load_settings(hook.konduktor_conn_id)) as session:
        session.call(submit, second)
    assert kube.names("secrets") == [f"{name}-scripts", f"{name}-secrets"]
    assert f"{name}-pending" not in kube.names("services")
    hook.delete(name)
    kube.wait_until_empty()


def test_a_dry_run_checks_the_data_and_fetches_nothing():
    KonduktorSecretOperator(task_id="t", name="{{ ds }}", data={"A": "variable:none"}).dry_run()
    with pytest.raises(SpecError, match="A connection has password, login"):
        KonduktorSecretOperator(task_id="t", name="a", data={"A": "connection:db.pasword"}).dry_run()


@pytest.mark.parametrize("where", ["text", "dict", "overrides", "envs"])
def test_a_literal_secret_is_masked_even_if_a_template_fails(where):
    value, broken = f"only-typed-in-{where}", "{{ no_such_name }}"
    arguments = {
        "text": {"spec": f'secrets: {{A: {value}}}\nrun: "{broken}"\n'},
        "dict": {"spec": {"secrets": {"A": value}, "run": broken}},
        "overrides": {"spec": {"run": broken}, "overrides": {"secrets": {"A": value}}},
        "envs": {"spec": {"run": broken}, "envs": {"SKYPILOT_DOCKER_PASSWORD": value}},
    }[where]
    operator = KonduktorLaunchOperator(task_id="t", namespace=broken, **arguments)
    operator.render_template_fields({})
    assert "no_such_name" in str(operator.rendering_error)
    assert redact(value) == "***"
