"""Tests downloading a real job's logs through a real collector, VictoriaLogs and the API server's proxy."""

import base64
from pathlib import Path

import pytest

from airflow_provider_konduktor import ClusterError, JobSetLogsOperator, SpecError, StorageError
from sandbox.layout import Layout
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD
from tests.support.nodes import Run

STORED = {"log_store": "victorialogs"}


def texts(logs):
    return {name: Path(logs.location, name).read_text().splitlines() for name in logs.files}


@pytest.mark.slow
def test_the_log_of_a_deleted_jobset_comes_back_whole(victoria, launcher, kube, s3):
    run = """seq 12000 | sed "s/^/$RANK /"; echo '{"loss": 0.25}'; printf 'bad \\377 byte\\n'; echo end"""
    job = launcher(s3, **STORED)(run, name="train", num_nodes=2)
    job.wait()
    for rank in range(2):
        victoria.wait_for(job.pod_name(rank), "end")
    job.hook.delete(job.name)
    wait_until(lambda: not kube.names("jobsets,pods"), "the job to go")
    arguments = {"name": "train", "konduktor_conn_id": job.hook.konduktor_conn_id, "store_delay": 0}
    assert Run(JobSetLogsOperator(task_id="logs", **arguments)).report == {
        "name": job.name,
        "namespace": kube.namespace,
        "location": f"{s3.url}/logs/{job.name}",
        "files": ["rank-0.log", "rank-1.log"],
    }
    for rank in range(2):
        lines = s3.read(f"logs/{job.name}/rank-{rank}.log").splitlines()
        assert lines == [
            *(f"{rank} {n}" for n in range(1, 12001)),
            '{"loss": "0.25"}',
            "bad \ufffd byte",
            "end",
        ]
    assert job.hook.logs(job.name, rank=1, tail=1) == ["end"]


@pytest.mark.slow
def test_the_store_gives_what_the_pods_lack_and_secrets_stay_hidden(victoria, launcher, kube, tmp_path):
    run = f'echo "attempt $RESTART_ATTEMPT $KEY"; {HOLD}; [ $RESTART_ATTEMPT = 1 ]'
    job = launcher(**STORED)(run, job_config={"max_restarts": 1}, secrets={"KEY": "canary-value"})
    victoria.wait_for(job.pod_name(0), "attempt 0 canary-value")
    job.release(0)
    victoria.wait_for(pod := job.pod_name(0, 1), "attempt 1 canary-value")
    job.shell(0, "echo kept > /proc/1/fd/1", 1)
    victoria.wait_for(pod, "kept")
    # Keep only the last line in the node's log file, as a rotation would.
    [file] = Layout().run.glob(f"log/pods/{kube.namespace}_{pod}_*/konduktor-container/0.log")
    (rotated := file.with_name("new")).write_text(file.read_text().splitlines(keepends=True)[-1])
    rotated.replace(file)
    wait_until(lambda: job.log(0, 1) == ["kept"], "the pod to have only its last line")
    whole = ["attempt 0 ***", f"--- The log goes on in the pod {pod}. ---", "attempt 1 ***", "kept"]
    assert texts(job.hook.download_logs(job.name, tmp_path)) == {"rank-0.log": whole}
    assert [job.hook.logs(job.name, tail=count) for count in (None, 1, 2)] == [whole, whole[-1:], whole[-2:]]


@pytest.mark.slow
def test_a_deleted_jobs_secrets_stay_hidden_and_the_cluster_keeps_no_value(
    victoria, launcher, kube, s3, tmp_path
):
    kube.request(
        "POST", "secrets", body={"metadata": {"name": "team"}, "stringData": {"SHARED": "canary-shared"}}
    )
    run = 'echo "$AWS_SECRET_ACCESS_KEY $OWN $SHARED"; printf %s "$OWN" | base64; echo end'
    job = launcher(s3, **STORED)(run, secrets=["team", {"OWN": "canary-own"}])
    job.wait()
    victoria.wait_for(job.pod_name(0), "end")
    job.hook.delete(job.name)
    kube.request("DELETE", "secrets", "team")
    wait_until(lambda: kube.names("secrets") == ["konduktor-log-masks-0"], "the job's own Secrets to go")
    hidden = ["*** *** ***", "***==", "end"]
    assert job.hook.logs(job.name) == hidden
    assert texts(job.hook.download_logs(job.name, tmp_path)) == {"rank-0.log": hidden}
    kept = b"".join(map(base64.b64decode, kube.get("secrets")[0]["data"].values())).decode()
    assert [each for each in ("canary", s3.buckets.secrets["writer"][:6]) if each in kept] == []


@pytest.mark.slow
def test_fingerprints_overflow_into_a_second_secret_and_a_known_value_adds_none(
    victoria, launcher, kube, monkeypatch
):
    monkeypatch.setattr("airflow_provider_konduktor._core.logstore.fingerprints.FULL_CHARACTERS", 1)
    launch = launcher(**STORED)
    jobs = [
        launch("echo $KEY; echo end", secrets={"KEY": f"canary-{each}"}) for each in ("one", "two", "one")
    ]
    for job in jobs:
        job.wait()
        victoria.wait_for(job.pod_name(0), "end")
        job.hook.delete(job.name)
    masks = [
        each for each in kube.get("secrets") if each["metadata"]["name"].startswith("konduktor-log-masks")
    ]
    assert [len(each["data"]) for each in masks] == [1, 1]
    assert [job.hook.logs(job.name) for job in jobs] == [["***", "end"]] * 3


@pytest.mark.slow
def test_a_second_download_does_not_overwrite_the_first(launcher, s3, tmp_path):
    job = launcher(s3)(f"echo one; {HOLD}; echo two")
    job.wait_for_line("one", 0)
    firsts = [job.hook.download_logs(job.name, place) for place in (tmp_path, None)]
    job.release(0)
    job.wait()
    seconds = [job.hook.download_logs(job.name, place) for place in (tmp_path, None)]
    assert seconds[0].location == f"{tmp_path}/{job.name}.2"
    assert [texts(each[0])["rank-0.log"][:2] for each in (firsts, seconds)] == [["one"], ["one", "two"]]
    assert [s3.texts(each[1].location)["rank-0.log"][:8] for each in (firsts, seconds)] == [
        "one\n",
        "one\ntwo\n",
    ]


def test_with_no_store_logs_come_from_the_pods_and_each_error_names_its_cause(launch, hook, tmp_path):
    job = launch("echo; echo rank $RANK", num_nodes=2)
    job.wait()
    assert texts(hook.download_logs("job", tmp_path)) == {
        f"rank-{n}.log": ["", f"rank {n}"] for n in range(2)
    }
    with pytest.raises(SpecError, match="Give a destination for the logs, or give the connection a bucket"):
        hook.download_logs(job.name)
    with pytest.raises(StorageError, match="Cannot write the logs to"):
        hook.download_logs(job.name, tmp_path / job.name / "rank-0.log")
    with pytest.raises(ClusterError, match=r"There is no JobSet .* give the connection a log_store"):
        hook.download_logs(job.name, tmp_path, uid="another")
