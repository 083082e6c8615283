"""Tests KonduktorLaunchOperator under a real scheduler and triggerer."""

import base64
import json

import pytest

from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Pods

MODES = ["deferred", "worker"]
RESULT = {"accuracy": 0.5, "eval/loss": [1, 2], "nested": {"a": None}, "seed": str(2**100), "#steps": 3}
RESULT_TEXT = json.dumps(RESULT | {"seed": 2**100})
WRITE_RESULT = f"echo '{RESULT_TEXT}' > $KONDUKTOR_OUTPUT_DIR/result.json"


@pytest.mark.parametrize("mode", MODES)
def test_the_log_is_live_and_the_result_comes_back_by_xcom(airflow, kube, mode):
    run = f"echo before $RANK; [ $RANK = 1 ] || {{ {HOLD}; }}; echo after 100%s; {WRITE_RESULT}"
    task = airflow.start(f"launch_{mode}", kube, run=run, nodes=2).task()
    task.wait_for_line("[rank 0] before 0")
    assert task.record()["state"] == ("deferred" if mode == "deferred" else "running")
    [jobset] = kube.get("jobsets")
    Pods(kube).release(0)
    assert task.wait() == "success"
    source = ".trigger.*" if mode == "deferred" else ""
    assert task.output() == task.output(source=source) == ["[rank 0] before 0", "[rank 0] after 100%s"]

    xcoms = task.xcoms()
    summary = xcoms.pop("return_value")
    assert xcoms == summary | {f"result.{key}": value for key, value in RESULT.items() if key != "#steps"}
    assert summary.pop("queued_seconds") >= 0
    assert summary.pop("run_seconds") > 0
    assert summary == {
        "name": jobset["metadata"]["name"],
        "namespace": kube.namespace,
        "uid": jobset["metadata"]["uid"],
        "state": "Completed",
        "map_index": -1,
        "num_nodes": 2,
        "restarts": 0,
        "gpu_seconds": 0,
        "result": RESULT,
        "output_uri": None,
        "checkpoint_uri": None,
        "resources": None,
    }
    kube.wait_until_empty()


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_exit_code_7_on_rank_1_fails_the_task_and_names_both(airflow, kube, mode):
    run = "[ $RANK = 1 ] || sleep 999; echo the cause; exit 7"
    task = airflow.start(f"launch_{mode}", kube, run=run, nodes=2).task()
    assert task.wait() == "failed"
    [name] = kube.names("jobsets")
    failure = task.xcoms()["failure"]
    assert failure["summary"].startswith(
        f"{name} failed: rank 1 on node sandbox ended with exit code 7 after"
    )
    assert task.error() == f"JobFailed: {failure.pop('summary')} Its last lines:\n    the cause"
    assert failure == {
        "kind": "JobFailed",
        "rank": 1,
        "node": "sandbox",
        "exit_code": 7,
        "last_lines": ["the cause"],
        "exception": None,
        "output_uri": None,
    }


@pytest.mark.parametrize("mode", MODES)
def test_a_job_that_gets_no_node_says_why_and_is_stopped_at_queue_timeout(airflow, kube, mode):
    task = airflow.start(f"impatient_{mode}", kube, run="true", gpus="H100:9").task()
    assert task.wait() == "failed"
    assert task.error().startswith("QueueTimeout: ")
    assert "Insufficient nvidia.com/gpu" in task.error()
    assert "resources.cpus is not set, so each rank requests 36, with no limit." in task.log()
    kube.wait_until_empty()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conf", "message"),
    [
        (
            {"nodes": "2\nenvs: {A: b}"},
            'tasks/from_conf.yaml:5: num_nodes is "2\nenvs: {A: b}". Give a whole number',
        ),
        ({"workdir": "/etc"}, "tasks/from_conf.yaml:3: workdir is /etc, which is outside the DAG bundle"),
    ],
    ids=["a value that looks like YAML", "a workdir outside the bundle"],
)
def test_a_bad_file_fails_with_its_line_creates_nothing_and_is_not_retried(airflow, kube, conf, message):
    task = airflow.start("retrying", kube, run="true", **conf).task()
    assert task.wait() == "failed"
    assert task.error().startswith(f"SpecError: {message}")
    assert task.record()["try_number"] == 1
    assert kube.names("jobsets,secrets,services") == []


def test_a_retry_adopts_the_running_jobset(airflow, kube):
    task = airflow.start("retrying", kube, run=f"echo started; {HOLD}").task()
    task.wait_for_line("[rank 0] started")
    [jobset] = kube.get("jobsets")
    task.kill_worker()
    task.wait_for_line("Adopting JobSet", attempt=2)
    assert kube.names("jobsets") == [jobset["metadata"]["name"]]
    Pods(kube).release(0)
    assert task.wait(attempt=2) == "success"
    assert task.xcoms()["uid"] == jobset["metadata"]["uid"]


@pytest.mark.slow
def test_a_retry_after_a_failed_job_starts_a_new_one_and_so_does_a_clear(airflow, kube):
    airflow.metrics.clear()
    task = airflow.start(
        "retrying", kube, run="echo try $AIRFLOW_CTX_TRY_NUMBER; [ $AIRFLOW_CTX_TRY_NUMBER != 1 ]"
    ).task()
    assert task.wait(attempt=2) == "success"
    second = task.xcoms()["uid"]
    task.clear()
    assert task.wait(attempt=3) == "success"
    assert task.xcoms()["uid"] != second
    assert [task.output(attempt) for attempt in (1, 2, 3)] == [[f"[rank 0] try {n}"] for n in (1, 2, 3)]
    assert airflow.metrics.endings("retrying") == ["Completed", "Completed", "Failed"]


@pytest.mark.slow
def test_a_job_that_fails_with_no_worker_is_reported_by_the_retry(airflow, kube):
    airflow.metrics.clear()
    task = airflow.start(
        "retrying", kube, run=f"[ $AIRFLOW_CTX_TRY_NUMBER = 2 ] && exit; echo up; {HOLD}; exit 7"
    ).task()
    task.wait_for_line("[rank 0] up")
    (worker := task.worker()).suspend()
    Pods(kube).release(0)
    wait_until(lambda: kube.get("jobsets")[0].get("status", {}).get("terminalState"), "the job to fail")
    worker.kill()
    assert task.wait(attempt=2) == "success"
    assert airflow.metrics.endings("retrying") == ["Completed", "Failed"]


def test_a_clear_while_deferred_stops_the_old_job_before_it_starts_the_new(airflow, kube):
    task = airflow.start("launch_deferred", kube, run=f"echo started; {HOLD}").task()
    task.wait_for_line("[rank 0] started")
    [old] = kube.names("jobsets")
    task.clear()
    task.wait_for_line("Created JobSet", attempt=2)
    assert not [name for name in kube.names("jobsets,pods") if name.startswith(old)]
    Pods(kube).release(0)
    assert task.wait(attempt=2) == "success"


def test_execution_timeout_interrupts_a_wait_on_the_worker(airflow, kube):
    task = airflow.start("timed_out", kube, run="sleep 999").task()
    assert task.wait() == "failed"
    assert task.error().startswith("AirflowTaskTimeout")


@pytest.mark.slow
def test_a_kubeconfig_in_the_connection_stays_out_of_the_trigger_and_the_log(airflow, kube):
    extra = {"kube_config_secret": json.dumps(kube.config())}
    body = {"connection_id": "made_by_a_test", "conn_type": "konduktor", "extra": json.dumps(extra)}
    airflow.api("POST", "/connections", body)
    task = airflow.start("other_connection", kube, run=f"echo started; {HOLD}").task()
    task.wait_for_line("[rank 0] started")
    stored = str(airflow.database("select kwargs from trigger"))
    Pods(kube).release(0)
    assert task.wait() == "success"
    assert "made_by_a_test" in stored
    key = kube.config()["users"][0]["user"]["client-key-data"]
    assert key not in stored + "".join(task.log())
    assert kube.get("jobsets")[0]["spec"]["ttlSecondsAfterFinished"] == 7 * 24 * 3600


@pytest.mark.slow
def test_templates_in_the_dag_are_rendered_and_values_from_xcom_are_not(airflow, kube):
    run = airflow.start("templated", kube)
    assert run.wait() == "success"
    expected = {
        ("written", -1): "A 1.10 x.yaml",
        ("from_xcom", -1): "{{ 6 * 7 }}",
        ("mapped", 0): "0",
        ("mapped", 1): "1.10",
        ("mapped_from_xcom", 0): "{{ 6 * 7 }}",
        ("kwargs_from_xcom", 0): "{{ 6 * 7 }}",
    }
    xcoms = {key: run.task(*key).xcoms() for key in expected}
    assert {key: base64.b64decode(xcoms[key]["result.text"]).decode() for key in expected} == expected
    assert [xcoms[key]["map_index"] for key in expected] == [index for _, index in expected]
    assert len({each["name"] for each in xcoms.values()}) == len(expected)


@pytest.mark.slow
def test_a_task_with_the_longest_ids_runs_and_its_jobset_names_them_in_full(airflow, kube):
    dag_id, task_id, run_id = "9" + "D." * 120, "_" + "Té." * 60 + "-" * 4, "manual__2026:+" + "r" * 230
    task = airflow.start(dag_id, kube, run_id).task(task_id)
    assert task.wait() == "success"
    annotations = kube.get("jobsets")[0]["metadata"]["annotations"]
    assert [annotations[f"airflow-provider-konduktor/{key}-id"] for key in ("dag", "task", "run")] == [
        dag_id,
        task_id,
        run_id,
    ]
    assert f"[rank 0] AIRFLOW_CTX_DAG_RUN_ID={run_id}" in task.output()
    assert f"[rank 0] AIRFLOW_CTX_TASK_ID={task_id}" in task.output()


def test_without_waiting_it_returns_a_reference_that_a_sensor_can_follow(airflow, kube):
    run = airflow.start("launch_then_sense", kube, run=f"{HOLD}; {WRITE_RESULT}")
    assert run.task().wait() == "success"
    metadata = wait_until(lambda: kube.get("jobsets"), "the JobSet")[0]["metadata"]
    assert run.task().xcoms()["return_value"] == {key: metadata[key] for key in ("name", "namespace", "uid")}
    Pods(kube).release(0)
    assert run.task("sense").wait() == "success"
    assert run.task("sense").xcoms()["result.accuracy"] == 0.5
    assert run.task("sense").outlet_events() == [run.task("sense").xcoms()["return_value"]]
    assert kube.names("jobsets") == [metadata["name"]]
