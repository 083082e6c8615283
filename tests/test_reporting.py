"""Tests how a job's lines become records of the task's log, and how its outcome ends the task."""

from unittest.mock import Mock

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, task

from airflow_provider_konduktor import JobSetSensor, KonduktorLaunchOperator
from airflow_provider_konduktor._core.jobs.status.outcome import JobSummary, Outcome
from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._runtime.reporting import BURST_LINES, log_event, report_outcome
from airflow_provider_konduktor.exceptions import ResultError


def records(lines):
    log_event(log := Mock(), Output("rank 3", lines, "log", Cursor()))
    return [call.args[0] % call.args[1:] for call in log.info.call_args_list]


@pytest.mark.parametrize(("count", "expected"), [(0, 0), (49, 49), (50, 1)])
def test_only_a_burst_shares_a_record_and_each_line_keeps_its_rank(count, expected):
    found = records([f"{number}%s" for number in range(count)])
    assert len(found) == expected
    assert "\n".join(found) == "\n".join(f"[rank 3] {number}%s" for number in range(count))


def test_log_group_markers_inside_a_burst_have_their_own_records():
    lines = ["a", "::group::one", "::group::two", *[""] * BURST_LINES, "::endgroup::"]
    empty = "\n".join(["[rank 3] "] * BURST_LINES)
    assert records(lines) == ["[rank 3] a", "::group::one", "::group::two", empty, "::endgroup::"]


def report_lost_result(kind, key=None, command=None, later=None):
    """Report a lost result for a task of that kind.

    With `key`, the next task takes that XCom. With `command`, a later task runs it, and the word OUTPUT in it
    becomes the text of an XComArg for the result. With `later`, the next task is the one that it returns.
    """
    with DAG("dag"):
        if kind == "function":
            running = task.konduktor(lambda: 1, task_id="train")().operator
        elif kind == "sensor":
            running = JobSetSensor(task_id="train", name="job")
        else:
            running = KonduktorLaunchOperator(task_id="train", spec={})
        if key:
            task(lambda value: None, task_id="next")(running.output[key])
        elif later:
            running >> later()
        else:
            text = command.replace("OUTPUT", f"{running.output['result.loss']}")
            running >> EmptyOperator(task_id="gate") >> BashOperator(task_id="next", bash_command=text)
    outcome = Outcome(JobSummary("job", "team", "uid", "Completed"), result_is_lost=True)
    return report_outcome(Mock(), {"task": running, "ti": Mock()}, outcome, resumed=False)


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("operator", "result"),
        ("operator", "result.loss"),
        ("operator", "return_value"),
        ("sensor", "result.loss"),
        ("function", "return_value"),
        ("function", "name"),
    ],
)
def test_a_lost_result_fails_the_task_if_another_task_takes_it(kind, key):
    with pytest.raises(ResultError, match=r"its result was lost.*: next"):
        report_lost_result(kind, key)


@pytest.mark.parametrize(("kind", "key"), [("operator", "name"), ("sensor", "uid"), ("function", "job.name")])
def test_a_lost_result_that_no_task_takes_does_not_fail_the_task(kind, key):
    assert report_lost_result(kind, key)["state"] == "Completed"


@pytest.mark.parametrize(
    "command",
    [
        "promote --loss OUTPUT",
        "{{ ti.xcom_pull('train') }}",
        "{{ ti.xcom_pull('train', none, 'result') | tojson }}",
        "{% if ti.xcom_pull(task_ids=['other', 'train'], key='result.' ~ params.metric) %}promote{% endif %}",
    ],
)
def test_a_lost_result_fails_the_task_if_a_later_tasks_template_pulls_it(command):
    with pytest.raises(ResultError, match=r"its result was lost.*: next\."):
        report_lost_result("operator", command=command)


@pytest.mark.parametrize(
    "command",
    ["{{ ti.xcom_pull('train', key='name') }}", "{{ ti.xcom_pull('other') }}", "echo ${#train[@]} {{"],
)
def test_a_template_that_does_not_pull_the_lost_result_does_not_fail_the_task(command):
    assert report_lost_result("operator", command=command)["state"] == "Completed"


def pull_the_result(ti):
    return ti.xcom_pull(task_ids="train", key="result")


def pull_from_a_list(**context):
    return context["ti"].xcom_pull(["other", "train"])


def pull_by_variables(ti, group="", metric="loss"):
    return ti.xcom_pull(task_ids=f"{group}train", key=f"result.{metric}")


def indented_function():
    def pull(ti):
        return (
            ti.xcom_pull("train", key="result.loss")
            or """
unindented"""
        )

    return pull


def pull_something_else(ti):
    return ti.xcom_pull("train", key="name"), ti.xcom_pull("other", key="result")


@pytest.mark.parametrize(
    "function", [pull_the_result, pull_from_a_list, pull_by_variables, indented_function()]
)
@pytest.mark.parametrize(
    "make_task",
    [
        lambda function: task(function, task_id="next")(),
        lambda function: PythonOperator(task_id="next", python_callable=function),
        lambda function: PythonOperator.partial(task_id="next", python_callable=function).expand(
            op_args=[[]]
        ),
    ],
    ids=["decorator", "operator", "mapped"],
)
def test_a_lost_result_fails_the_task_if_a_later_tasks_function_pulls_it(make_task, function):
    with pytest.raises(ResultError, match=r"its result was lost.*: next\."):
        report_lost_result("operator", later=lambda: make_task(function))


def test_a_lost_result_fails_the_task_if_a_mapped_decorated_function_pulls_it():
    with pytest.raises(ResultError, match=r"its result was lost.*: next\."):
        report_lost_result(
            "operator", later=lambda: task(pull_by_variables, task_id="next").expand(metric=["a"])
        )


@pytest.mark.parametrize("function", [pull_something_else, print])
def test_a_function_that_does_not_pull_the_lost_result_does_not_fail_the_task(function):
    summary = report_lost_result(
        "operator", later=lambda: PythonOperator(task_id="next", python_callable=function)
    )
    assert summary["state"] == "Completed"
