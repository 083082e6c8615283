"""Tests a Clear that comes while a task defers or resumes.

Such a Clear finds the task running and leaves its `next_method` set, so Airflow resumes the next try.
"""

import pytest

from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Pods, driver_and_workers
from tests.support.servers import HELD

# No test can time a Clear that reads the task just before it defers. So this writes the state that the
# scheduler leaves after such a Clear.
CLEAR_AS_IT_DEFERS = "update task_instance set state = null, max_tries = try_number + max_tries where id = %s"


def clear_as_it_defers(task):
    task.wait_for("deferred")
    task.run.airflow.database(CLEAR_AS_IT_DEFERS, task.record()["id"])


@pytest.mark.slow
def test_a_clear_while_the_task_resumes_reruns_the_job_with_its_full_execution_timeout(proxied, kube):
    proxy = proxied.proxy
    proxy.hold = lambda request: request.method == "DELETE" and "/jobsets/" in request.path and "before"
    run = f"echo try $AIRFLOW_CTX_TRY_NUMBER; [ $AIRFLOW_CTX_TRY_NUMBER = 1 ] || {{ {HOLD}; }}"
    task = proxied.start("within_a_day", kube, run=run).task()
    [deletion] = wait_until(lambda: proxy.held, "the resumed task to delete its job")
    proxy.hold = lambda request: None
    backdate = "update task_instance set start_date = now() - interval '23 hours' where id = %s"
    proxied.database(backdate, task.record()["id"])
    task.clear()
    proxy.release(deletion)
    assert task.wait_for("deferred", "success", attempt=2) == "deferred"
    has_full_timeout = "select trigger_timeout > now() + interval '23 hours' from task_instance where id = %s"
    assert proxied.database(has_full_timeout, task.record()["id"]) == [(True,)]
    task.wait_for_line("[rank 0] try 2", attempt=2)
    Pods(kube).release(0)
    assert task.wait(attempt=2) == "success"
    assert task.output(attempt=2) == ["[rank 0] try 2"]


@pytest.mark.slow
def test_a_clear_as_the_task_defers_runs_the_job_again(proxied, kube):
    run = f"echo try $AIRFLOW_CTX_TRY_NUMBER; [ $AIRFLOW_CTX_TRY_NUMBER = 2 ] || {{ {HOLD}; }}"
    task = proxied.start("once_deferred", kube, run=run).task()
    clear_as_it_defers(task)
    assert task.wait(attempt=2) == "success"
    assert task.output(attempt=2) == ["[rank 0] try 2"]
    kube.wait_until_empty()


@pytest.mark.slow
def test_a_clear_as_the_task_defers_rolls_out_again(proxied, site):
    task = proxied.start("serve_deferred", site.kube, version="new", run=HELD).task("serve")
    clear_as_it_defers(task)
    assert task.wait_for("deferred", "failed", "success", attempt=2) == "deferred"
    task.wait_for_line("[replica 0] loading", attempt=2)
    site.release()
    assert task.wait(attempt=2) == "success"
    assert task.record()["try_number"] == 2
    site.wait_for_answer("new")


def test_a_clear_as_a_sensor_defers_waits_again(proxied, kube):
    kube.create(driver_and_workers("theirs", "sleep 999", "sleep 999"))
    task = proxied.start("watch_deferred", kube).task("sense")
    clear_as_it_defers(task)
    assert task.wait_for("deferred", "failed", attempt=2) == "deferred"
