"""Tests that whatever ends a task also stops its job, unless another try will adopt the job."""

import pytest

from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Pods, driver_and_workers
from tests.support.proxy import is_watch, status

MODES = ["deferred", "worker"]
ENDLESS = f"echo started $RANK; {HOLD}"


def running(airflow, dag_id, kube, run=ENDLESS, **conf):
    task = airflow.start(dag_id, kube, run=run, **conf).task()
    task.wait_for_line("[rank 0] started 0")
    return task


@pytest.mark.parametrize("mode", MODES)
def test_ending_a_task_by_hand_stops_its_job(fault_airflow, sandbox, mode):
    def scenario(kube, case):
        task = running(fault_airflow, f"twice_{mode}", kube)
        [name] = kube.names("jobsets")
        if case == "run failed":
            task.run.mark("failed")
        else:
            task.mark(case)
        state = case.split()[-1]
        task.wait_for_line(f"Stopped {name}, because the task was marked {state}.")
        kube.wait_until_empty()
        assert (task.record()["state"], task.record()["try_number"]) == (state, 1)

    sandbox.run_in_namespaces(scenario, ["failed", "success", "run failed"])


@pytest.mark.slow
def test_a_clear_stops_the_job_without_waiting_for_the_next_try_and_that_try_runs_it_again(
    fault_airflow, sandbox
):
    def scenario(kube, mode):
        task = running(fault_airflow, f"pausable_{mode}", kube)
        [old] = kube.names("jobsets")
        with task.run.paused():
            task.clear()
            task.wait_for_line(f"Stopped {old}, because the task was cleared.")
            kube.wait_until_empty()
        task.wait_for_line("[rank 0] started 0", attempt=2)
        assert old not in kube.names("jobsets")
        Pods(kube).release(0)
        assert task.wait(attempt=2) == "success"

    sandbox.run_in_namespaces(scenario, MODES)


@pytest.mark.slow
def test_a_stop_prints_the_last_lines_of_the_ranks_that_were_not_streamed(proxied, sandbox):
    def scenario(kube, mode):
        task = running(proxied, f"once_{mode}", kube, run=f"trap '' TERM; {ENDLESS}", nodes=2)
        Pods(kube).wait_for_line("started 1", 1)
        task.mark("failed")
        assert task.wait_for_line("The last lines of") == "The last lines of rank 1:\n    started 1"

    sandbox.run_in_namespaces(scenario, MODES)


def test_a_stop_is_in_the_log_though_sigkill_comes_right_after_the_delete(proxied, kube):
    task = running(proxied, "twice_worker", kube)
    [name] = kube.names("jobsets")
    with task.killed_after(kube, "DELETE"):
        task.mark("failed")
    task.wait_for_line(f"Stopped {name}, because the task was marked failed.")
    kube.wait_until_empty()


def test_a_task_that_is_ended_while_it_creates_its_job_leaves_nothing(proxied, kube):
    proxy = proxied.proxy
    proxy.hold = lambda request: request.method == "POST" and request.path.endswith("/jobsets") and "after"
    task = proxied.start("twice_deferred", kube, run=ENDLESS, nodes=2).task()
    [request] = wait_until(lambda: proxy.held, "the create")
    task.mark("failed")
    proxy.release(request)
    task.wait_for_line("Stopped ")
    kube.wait_until_empty()


def test_execution_timeout_stops_the_job_though_a_retry_is_left_and_the_triggerer_restarts(
    fault_airflow, sandbox
):
    def scenario(kube, mode):
        task = running(fault_airflow, f"limited_{mode}", kube)
        [name] = kube.names("jobsets")
        if mode == "deferred":
            task.triggerer().stop()
        task.wait_for("up_for_retry")
        assert task.error().startswith("AirflowTaskTimeout")
        assert f"Stopped {name}, because execution_timeout has passed." in task.log()
        kube.wait_until_empty()

    sandbox.run_in_namespaces(scenario, MODES)


def test_only_the_last_failed_try_stops_a_job_that_cannot_be_watched(proxied, sandbox):
    refusal = 'User "airflow" cannot watch resource "pods"'
    proxied.proxy.answer = lambda request: status(403, refusal) if is_watch(request) else None

    def scenario(kube, dag_id):
        task, last = proxied.start(dag_id, kube, run=ENDLESS).task(), 2 if "twice" in dag_id else 1
        assert task.wait(attempt=last) == "failed"
        name = task.wait_for_line("Created JobSet").partition("/")[2].rstrip(".")
        assert task.error(last).startswith("ClusterError: The API server answered 403")
        assert refusal in task.error(last)
        assert f"Stopped {name}, because the task has failed, and will not be tried again." in task.log(last)
        if last == 2:
            assert f"{name} is left as it is, for the next try to find." in task.log(1)
            assert f"Adopting JobSet {kube.namespace}/{name}, from an earlier try." in task.log(2)
        kube.wait_until_empty()

    sandbox.run_in_namespaces(
        scenario, ["twice_deferred", "twice_worker", "no_retry_on_cluster_error_worker"]
    )


def test_sigterm_leaves_the_job_only_to_a_retry_which_deletes_it_unless_the_job_fails(proxied, sandbox):
    def scenario(kube, case):
        run = f"{ENDLESS}; exit {7 if case == 'job fails' else 0}"
        task = running(proxied, "once_worker" if case == "no retry" else "twice_worker", kube, run=run)
        [jobset] = kube.get("jobsets")
        task.worker().terminate()
        if case == "no retry":
            assert task.wait() == "failed"
            assert task.error() == "Interrupted: The worker was told to stop."
        else:
            task.wait_for_line("[rank 0] started 0", attempt=2)
            assert [each["metadata"]["uid"] for each in kube.get("jobsets")] == [jobset["metadata"]["uid"]]
            task.mark("failed") if case == "marked failed" else Pods(kube).release(0)
            assert task.wait(attempt=2) == ("success" if case == "job completes" else "failed")
        if case == "job fails":
            assert (task.xcoms()["failure"]["exit_code"], len(kube.names("jobsets"))) == (7, 1)
        else:
            kube.wait_until_empty()

    sandbox.run_in_namespaces(scenario, ["no retry", "job completes", "job fails", "marked failed"])


def test_ending_a_sensor_leaves_the_jobset(proxied, sandbox):
    def scenario(kube, mode):
        kube.create(driver_and_workers("theirs", "sleep 999", "sleep 999"))
        task = proxied.start(f"watch_{mode}", kube).task("sense")
        task.wait_for_line("All 3 ranks are running.")
        task.mark("failed")
        task.wait_for_a_trigger_to_end() if mode == "deferred" else task.wait_for_line("Interrupted")
        assert "deletionTimestamp" not in kube.get("jobsets")[0]["metadata"]

    sandbox.run_in_namespaces(scenario, MODES)


def test_a_stalled_job_shows_its_ranks_last_lines_is_stopped_and_may_be_retried(proxied, sandbox):
    def scenario(kube, mode):
        run = 'echo last of $RANK; [ "$AIRFLOW_CTX_TRY_NUMBER" = 2 ] || sleep 999'
        task = proxied.start(f"twice_{mode}", kube, run=run, nodes=2, stall=15, only_at_first=True).task()
        assert task.wait(attempt=2) == "success"
        assert task.error().startswith("JobStalled: ")
        shown = [line for line in task.log(source="") if line.startswith("The last lines")]
        assert shown == [f"The last lines of rank {rank}:\n    last of {rank}" for rank in range(2)]
        kube.wait_until_empty()

    sandbox.run_in_namespaces(scenario, MODES)
