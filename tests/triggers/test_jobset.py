"""Tests a deferred job while its triggerers stop, crash and stall. They share no folder with the workers."""

import asyncio
import json
import shutil
import signal
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor import JobSetTrigger
from airflow_provider_konduktor._airflow.log_truncation import ERASED_NOTICE
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.triggerer.saved_position import REPEAT_NOTICE, XCOM_KEY
from sandbox.waiting import wait_until
from tests.support.airflow_server import Triggerer
from tests.support.following import complete, unmanaged
from tests.support.jobs import HOLD, Pods
from tests.support.numbered_lines import LineCounts

COUNTER = (
    "n=0; until [ -e /konduktor/output/go ]; do n=$((n + 1)); echo line $n; sleep 0.1; done; echo end $n"
)


@pytest.mark.parametrize(
    "fault", ["crashes", *(pytest.param(each, marks=pytest.mark.slow) for each in ("stops", "stalls"))]
)
def test_the_job_and_its_log_survive_a_triggerer_that(fault_airflow, kube, fault):
    task = fault_airflow.start("once_deferred", kube, run=COUNTER).task()
    # This is more lines than a successor may repeat.
    task.wait_for_line("[rank 0] line 150")
    [job], first = [jobset["metadata"] for jobset in kube.get("jobsets")], task.triggerer()
    {"stops": Triggerer.stop, "crashes": fault_airflow.crash, "stalls": fault_airflow.freeze}[fault](first)
    fault_airflow.expire_heartbeat(first)
    printed = len(task.output())
    task.triggerer(other_than=first)
    # Wait for so many lines that a stalled triggerer's backlog is more than it may repeat.
    wait_until(lambda: len(task.output()) > printed + 300, "the other triggerer to go on", 240, every=1)
    if fault == "stalls":
        first.signal_all(signal.SIGCONT)
        task.wait_for_line("Trigger cancelled by user action")
        task.wait_for_line(f"{job['name']} is left as it is, since the task is deferred.")
        task.wait_for_a_trigger_to_end()
    Pods(kube).release(0)
    assert (task.wait(), task.xcoms()["uid"]) == ("success", job["uid"])
    counts = LineCounts.of(task.entries(), int(task.output()[-1].split()[-1]))
    assert (counts.lost, counts.lost_under_notice, counts.repeated) == (0, 0, 0)
    assert counts.repeated_under_notice < 300, "No notice excuses a stalled triggerer's whole backlog"
    assert task.log().count(REPEAT_NOTICE) == (fault != "stops")
    assert ERASED_NOTICE not in task.log()
    assert len([line for line in task.log() if line == "Its one rank is running."]) == 1
    if fault == "stops":
        assert counts.repeated_under_notice == 0


@pytest.mark.slow
def test_a_triggerer_that_gets_a_task_back_says_that_airflow_has_erased_its_earlier_lines(
    fault_airflow, kube
):
    task = fault_airflow.start("once_deferred", kube, run=COUNTER).task()
    task.wait_for_line("[rank 0] line 1")
    fault_airflow.freeze(first := task.triggerer())
    fault_airflow.expire_heartbeat(first)
    # A real stall outlasts the lease on the log position, and so does the time that 200 lines take.
    later = f"[rank 0] line {len(Pods(kube).log(0)) + 200}"
    second = task.triggerer(other_than=first)
    task.wait_for_line(later)
    first.signal_all(signal.SIGCONT)
    task.wait_for_a_trigger_to_end()
    fault_airflow.crash(second)
    task.wait_for_line(ERASED_NOTICE)
    Pods(kube).release(0)
    assert task.wait() == "success"
    starts = [line for line in task.log() if line.startswith("trigger ") and line.endswith(" starting")]
    assert len(starts) == 2, "Airflow has kept all three, so the notice is no longer true"
    counts = LineCounts.of(task.entries(), int(task.output()[-1].split()[-1]))
    assert (counts.lost, counts.repeated) == (0, 0)


@pytest.mark.slow
def test_a_burst_of_lines_as_the_job_ends_reaches_the_task_log_whole(fault_airflow, kube):
    task = fault_airflow.start("once_deferred", kube, run=f"echo started; {HOLD}; seq 3000").task()
    task.wait_for_line("[rank 0] started")
    Pods(kube).release(0)
    assert task.wait() == "success"
    assert task.output() == [f"[rank 0] {line}" for line in ("started", *range(1, 3001))]


@pytest.mark.slow
def test_a_task_that_is_ended_during_an_outage_has_its_job_stopped_after_it(fault_airflow, kube):
    task = fault_airflow.start("once_deferred", kube, run=f"echo started; {HOLD}").task()
    task.wait_for_line("[rank 0] started")
    fault_airflow.proxy.refuse = lambda request: True
    task.mark("failed")
    task.wait_for_line("Trying again")
    task.wait_for_a_trigger_to_end()
    fault_airflow.proxy.reset()
    kube.wait_until_empty()


@pytest.mark.slow
def test_jobs_that_end_while_no_triggerer_runs_get_their_own_outcome_whatever_deadlines_passed(
    fault_airflow, kube
):
    for triggerer in fault_airflow.triggerers:
        fault_airflow.crash(triggerer)
    cases = [("prompt", 0), ("prompt", 7), ("limited", 0)]
    good, bad, late = (
        fault_airflow.start(f"{kind}_deferred", kube, run=f"echo last; exit {code}").task()
        for kind, code in cases
    )
    # Its execution_timeout is longer than the others' timeouts, and the scheduler resumes it.
    assert late.wait() == "success"
    assert "The last lines of rank 0:\n    last" in late.log()
    assert [task.record()["state"] for task in (good, bad)] == ["deferred"] * 2
    assert good.xcoms()[XCOM_KEY]["holder"] is None, "The worker opens the wait"
    fault_airflow.triggerers[0].start()
    assert (good.wait(), bad.wait()) == ("success", "failed")
    assert bad.xcoms()["failure"]["exit_code"] == 7


@pytest.mark.slow
def test_the_worker_reports_the_outcome_though_the_jobset_and_the_triggerers_log_are_gone(
    fault_airflow, kube
):
    noise = r"printf 'a\306b\n1%%\r2%%\n'; head -c 2000000 /dev/zero | tr '\0' x; echo"
    result = "echo '{\"score\": 1}' > $KONDUKTOR_OUTPUT_DIR/result.json"
    task = fault_airflow.start("pausable_deferred", kube, run=f"{noise}; echo last; {HOLD}; {result}").task()
    task.wait_for_line("[rank 0] last")
    [name], triggerer = kube.names("jobsets"), task.triggerer()
    with task.run.paused():
        Pods(kube).release(0)
        task.wait_for("scheduled")
        task.wait_for_a_trigger_to_end()
        kube("delete", "jobset", name, "--cascade=foreground")
        shutil.rmtree(triggerer.logs / "dag_id=pausable_deferred")
    assert (task.wait(), task.xcoms()["result.score"]) == ("success", 1)
    assert task.output() == []
    assert "\n    ".join(["The last lines of rank 0:", "a\ufffdb", "2%", "x" * 1000, "last"]) in task.log()
    task.wait_for_line(f"{name} completed in ")


@pytest.mark.slow
def test_a_job_that_passes_a_limit_is_stopped_though_its_task_gets_no_worker(fault_airflow, sandbox):
    def scenario(kube, case):
        dag_id, conf, error = case
        task = fault_airflow.start(dag_id, kube, run="echo started; sleep 999", **conf).task()
        task.wait_for("deferred")
        with task.run.paused():
            task.wait_for_line("Stopped ")
            kube.wait_until_empty()
        assert task.error().startswith(error)

    cases = [
        ("pausable_deferred", {"stall": 10}, "JobStalled"),
        ("limited_deferred", {}, "AirflowTaskTimeout"),
    ]
    fault_airflow.wait_for_triggerers()
    sandbox.run_in_namespaces(scenario, cases)


@pytest.mark.slow
def test_a_triggerer_that_crashes_as_it_stops_a_stalled_job_leaves_the_cause_to_its_successor(
    fault_airflow, kube
):
    proxy = fault_airflow.proxy
    proxy.hold = lambda request: request.method == "DELETE" and not proxy.held and "after"
    task = fault_airflow.start("once_deferred", kube, run="echo last; sleep 999", stall=5).task()
    wait_until(lambda: proxy.held, "the delete", 300)
    fault_airflow.crash(task.triggerer())
    assert (task.wait(), task.xcoms()["failure"]["kind"]) == ("failed", "JobStalled")


def test_a_trigger_that_owns_its_job_waits_for_an_unusable_connection_to_be_repaired(
    kube, monkeypatch, tmp_path
):
    monkeypatch.setattr(timings, "connection_retry_interval", 0)
    ref, config = unmanaged(kube, "job"), tmp_path / "kubeconfig"
    complete(kube, "job")
    monkeypatch.setenv("AIRFLOW_CONN_LATE", json.dumps({"conn_type": "http"}))
    repaired = json.dumps({"conn_type": "konduktor", "extra": {"kube_config_path": str(config)}})

    def event(owns_job):
        trigger = JobSetTrigger(ref.name, ref.namespace, "late", uid=ref.uid, owns_job=owns_job)
        # When the trigger logs each problem, the test repairs it: first the connection, then its kubeconfig.
        trigger._log = Mock(
            warning=lambda *_: monkeypatch.setenv("AIRFLOW_CONN_LATE", repaired),
            info=lambda *_: config.exists() or shutil.copy(kube.account.kubeconfig, config),
        )

        async def first():
            return await anext(trigger.run())

        return asyncio.run(first()).payload

    assert event(owns_job=False)["failure"]["kind"] == "ClusterError"
    assert event(owns_job=True)["state"] == "Completed"
