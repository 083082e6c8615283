"""Tests paging, escaping and finding a job, on lines written to VictoriaLogs and to a fake Loki."""

import time
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor import ClusterError, JobSetLogsOperator, KonduktorHook, SpecError
from airflow_provider_konduktor._core.logstore.backends import VictoriaLogs, create_store
from airflow_provider_konduktor._core.logstore.store import Query, Span
from airflow_provider_konduktor._runtime.connection.session import open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from tests.support.jobs import Pods, driver_and_workers
from tests.support.nodes import Run

SECOND = 10**9
JOB = "train-0123456789"
MAIN = "konduktor-container"


class Planted:
    def __init__(self, store, kube, connection, folder):
        self.store, self.namespace, self.folder = store, kube.namespace, folder
        own = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace}
        self.conn_id = lambda **fields: connection(**own | store.fields | fields)
        self.hook = KonduktorHook(self.conn_id())
        self._now = time.time_ns()

    def entries(self, pod, lines, ago=600, step=1, container=MAIN, namespace=None):
        fields = dict(zip(self.store.names, (namespace or self.namespace, pod, container), strict=False))
        return [(self._now - ago * SECOND + int(at * step), line, fields) for at, line in enumerate(lines)]

    def put(self, *arguments, **options):
        self.store.put(self.entries(*arguments, **options))

    def files(self, name, **options):
        logs = self.hook.download_logs(name, self.folder, **options)
        return {each: Path(logs.location, each).read_bytes().decode().split("\n")[:-1] for each in logs.files}


@pytest.fixture
def in_loki(loki, kube, connection, tmp_path):
    return Planted(loki, kube, connection, tmp_path)


@pytest.fixture(params=["victoria", "loki"])
def planted(request, victoria, kube, connection, tmp_path):
    return Planted(request.getfixturevalue(request.param), kube, connection, tmp_path)


@pytest.mark.slow
def test_each_line_comes_once_across_pages_even_where_many_share_a_timestamp(planted, monkeypatch):
    monkeypatch.setattr(VictoriaLogs, "page_size", 1000)
    numbered, burst = [f"line {number}" for number in range(3500)], ["the same"] * 2200
    planted.store.put(
        planted.entries(f"{JOB}-workers-0-0-aaaaa", numbered)
        + planted.entries(f"{JOB}-workers-0-1-bbbbb", ["thrice"] * 3000, step=1 / 3)
        + planted.entries(f"{JOB}-workers-0-10-ccccc", burst, step=0)
    )
    expected = {"rank-0.log": numbered, "rank-1.log": ["thrice"] * 3000, "rank-10.log": burst}
    assert planted.files(JOB) == expected
    assert planted.hook.logs(JOB, tail=2) == numbered[-2:]


@pytest.mark.slow
def test_attempts_follow_one_another_and_nothing_of_another_job_gets_in(planted):
    odd = ['quote " backslash \\ tab \t', "snowman ☃ \u2028"]
    planted.store.put(
        planted.entries(f"{JOB}-workers-0-0-zzzzz", ["first", "::konduktor-result::e30="], ago=40 * 86400)
        + planted.entries(f"{JOB}-workers-0-0-aaaaa", [*odd, "1%\r50%\r100%\0\r\n"])
        + planted.entries(f"{JOB}-workers-0-0-aaaaa", ["aside"], container="metrics")
        + planted.entries(f"{JOB}-workers-0-0-aaaaa", ["a path"], container="../../escaped")
        + planted.entries(f"{JOB}-workers-0-0-aaaaa", ["elsewhere"], namespace=f"{planted.namespace}-2")
        + planted.entries(f"re{JOB}-workers-0-0-aaaaa", ["another job"])
    )
    assert planted.files(JOB, since=45 * 86400) == {
        "rank-0.log": [
            "first",
            f"--- The log goes on in the pod {JOB}-workers-0-0-aaaaa. ---",
            *odd,
            "100%\ufffd",
        ],
        "workers-0-0.metrics.log": ["aside"],
    }


@pytest.mark.slow
def test_a_task_files_name_means_the_job_that_started_last(planted, launch):
    planted.store.put(
        planted.entries(
            "my-train-aaaaaaaaaa-workers-0-0-aaaaa", ["old, and long"] * 2, ago=900, step=890 * SECOND
        )
        + planted.entries("my-train-bbbbbbbbbb-workers-0-0-aaaaa", ["latest"], ago=600)
        + planted.entries("my-train-cccccccccc-workers-0-0-aaaaa", ["older"], ago=700)
        + planted.entries("my-train-big-dddddddddd-workers-0-0-aaaaa", ["another name"], ago=5)
        + planted.entries("theirs-driver-0-0-aaaaa", ["not ours"], container="main")
        + planted.entries("theirs-too-driver-0-0-aaaaa", ["another name"], container="main")
    )
    assert planted.files("My_Train") == {"rank-0.log": ["latest"]}
    assert planted.files("theirs") == {"driver-0-0.main.log": ["not ours"]}
    assert planted.hook.logs("theirs") == ["not ours"]
    planted.put("theirs-workers-0-0-aaaaa", ["a worker"], container="main")
    with pytest.raises(ClusterError, match=r"Download all: driver-0-0\.main\.log, workers-0-0\.main\.log"):
        planted.hook.logs("theirs")
    (kept := launch("echo kept", name="my-train")).wait()
    assert planted.files("my-train") == {"rank-0.log": ["kept"]}
    planted.store.put(
        [(time.time_ns(), *planted.entries("my-train-eeeeeeeeee-workers-0-0-aaaaa", ["deleted"])[0][1:])]
    )
    assert planted.files("my-train") == {"rank-0.log": ["deleted"]}
    assert planted.files(kept.name) == {"rank-0.log": ["kept"]}


@pytest.mark.slow
def test_a_name_or_a_value_is_never_part_of_the_query(planted):
    planted.put(f"{JOB}-workers-0-0-aaaaa", ["private"])
    for name in (".*", "t.ain-0123456789", f'x" OR "{JOB}', f"x|{JOB}", "x\\", "x`}", "(", "a\nb"):
        with pytest.raises(ClusterError, match="There is no JobSet"):
            planted.files(name)
    value = 'a" OR "b\\ `c` {d}, é\n*'
    planted.store.put([(time.time_ns(), "found", {"job": value}), (time.time_ns(), "other", {"job": "a"})])
    with open_session(settings := load_settings(planted.conn_id())) as session:
        query, span = Query({"job": value}), Span.last(60)
        assert (
            session.call(
                lambda client: create_store(settings.log_store, client).find_one(query, span, True)
            ).text
            == "found"
        )


def test_a_stores_transient_error_is_retried_and_its_refusal_is_explained(in_loki):
    def failure(**fields):
        with pytest.raises(ClusterError) as caught:
            KonduktorHook(in_loki.conn_id(**fields)).download_logs(JOB, in_loki.folder)
        assert "canary" not in str(caught.value)
        return str(caught.value)

    in_loki.put(f"{JOB}-workers-0-0-aaaaa", ["whole"])
    in_loki.store.failures = [(503, "busy"), (429, "too many outstanding requests")]
    assert KonduktorHook(in_loki.conn_id(log_store_secret="a-token")).logs(JOB) == ["whole"]
    assert "It answered 401: invalid credentials. Check log_store_secret" in failure(
        log_store_secret="x:canary"
    )
    assert "no org id" in failure(log_store_tenant="")
    in_loki.store.failures = [(200, "<html>Log in</html>")]
    assert "does not answer as Loki does" in failure()
    in_loki.put(f"{JOB}-workers-0-1-aaaaa", ["too many"] * 5001, step=0)
    assert "max entries limit" in failure()
    assert [path for path in in_loki.folder.rglob("*") if path.is_file()] == []
    with pytest.raises(SpecError, match="cannot name a label of Loki's"):
        KonduktorHook(in_loki.conn_id(log_store_fields='pod=a"}')).logs(JOB)


def test_an_existing_jobset_maps_ranks_to_pods_and_its_logs_are_read_though_the_store_fails(in_loki, kube):
    kube.create(driver_and_workers("theirs", "echo driving; sleep 999", "echo working; sleep 999"))
    Pods(kube).wait_for_line("working", 1)
    began = datetime.fromisoformat(kube.get("jobsets")[0]["metadata"]["creationTimestamp"]).timestamp()
    [(_, *rest)] = in_loki.entries("theirs-workers-0-1-aaaaa", ["an earlier pod"], container="main")
    in_loki.store.put([(int(began) * SECOND, *rest)])
    assert in_loki.hook.logs("theirs", rank=2)[::2] == ["an earlier pod", "working"]
    with pytest.raises(ClusterError, match=r"theirs has no rank 3\. Its last is 2\."):
        in_loki.hook.logs("theirs", rank=3)
    assert KonduktorHook(in_loki.conn_id(log_store_tenant="wrong")).logs("theirs", rank=2) == ["working"]


def test_the_operator_waits_for_the_store_to_ingest_the_last_lines(in_loki, monkeypatch):
    pod, clock = f"{JOB}-workers-0-0-aaaaa", Mock()
    in_loki.put(pod, ["early"])
    clock.sleep = lambda seconds: in_loki.put(pod, [f"{seconds} s late"], ago=0)
    monkeypatch.setattr("airflow_provider_konduktor._runtime.admin.log_download.time", clock)
    arguments = {"name": "train", "destination": in_loki.folder, "konduktor_conn_id": in_loki.conn_id()}
    run = Run(JobSetLogsOperator(task_id="logs", **arguments))
    assert Path(run.report["location"], "rank-0.log").read_text() == "early\n15 s late\n"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"log_store": "elastic"}, "must have victorialogs or loki as its log_store"),
        ({"log_store_url": "http://logs"}, "must have victorialogs or loki as its log_store"),
        (
            {"log_store": "loki", "log_store_url": "https://a:canary@logs"},
            "A password belongs in log_store_secret",
        ),
        (
            {"log_store": "loki", "log_store_url": "service:a/b:1/../../secrets"},
            "must have a log_store_url such as",
        ),
        ({"log_store": "loki", "log_store_secret": "canary"}, "which the API server's proxy would drop"),
        ({"log_store": "victorialogs", "log_store_tenant": "research"}, "must have AccountID:ProjectID"),
        ({"log_store": "loki", "log_store_fields": "pods=a"}, "must have log_store_fields such as"),
    ],
)
def test_a_wrong_connection_is_refused_and_shows_no_password(connection, fields, message):
    with pytest.raises(ClusterError, match=message) as caught:
        load_settings(connection(**fields))
    assert "canary" not in str(caught.value)
