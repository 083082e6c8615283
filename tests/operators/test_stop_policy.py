"""Tests whether a worker stops its job when Airflow is slow to answer or a retry policy is set."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from airflow.sdk import RetryAction, RetryDecision, RetryPolicy
from airflow.sdk.execution_time.task_runner import _evaluate_retry_policy

from airflow_provider_konduktor import ClusterError, KonduktorLaunchOperator
from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.session import Interrupted
from airflow_provider_konduktor._runtime.worker import stop_policy


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("failed", "the task was marked failed"),
        ("restarting", "the task was cleared"),
        ("up_for_retry", None),
    ],
)
def test_a_try_with_a_retry_left_waits_for_airflows_late_answer(monkeypatch, state, reason):
    overdue = threading.Event()

    def evaluate(**about):
        overdue.set()
        return SimpleNamespace(action=RetryAction.RETRY)

    monkeypatch.setattr(timings, "task_state_timeout", 0)
    monkeypatch.setattr(task_state, "read_state", lambda *ids: overdue.wait() and state)
    assert stop_policy.reason_to_stop(Interrupted(), context(1, SimpleNamespace(evaluate=evaluate))) == reason


def test_the_last_try_stops_its_job_if_airflow_does_not_answer(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(timings, "task_state_timeout", 0)
    monkeypatch.setattr(task_state, "read_state", lambda *ids: over.wait() and "failed")
    assert (
        stop_policy.reason_to_stop(Interrupted(), context(0))
        == "the task has failed, and will not be tried again"
    )
    over.set()


def context(retries, policy=None):
    ti = SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=-1, try_number=1, max_tries=retries)
    return {"ti": ti, "task": SimpleNamespace(retry_policy=policy)}


def test_the_retry_policy_is_evaluated_once_and_airflow_gets_the_same_decision(monkeypatch):
    class Changeable(RetryPolicy):
        def __init__(self):
            self.answers = [RetryDecision.retry(), RetryDecision.fail()]

        def evaluate(self, exception, try_number, max_tries, context=None):
            return self.answers.pop(0)

    operator = KonduktorLaunchOperator(task_id="t", spec={}, retry_policy=(policy := Changeable()))
    own, error = context(1) | {"task": operator}, ClusterError("no answer")
    monkeypatch.setattr(stop_policy, "own_state", lambda context: stop_policy.RUNNING)
    assert stop_policy.reason_to_stop(error, own) is None
    ti = SimpleNamespace(task=operator, try_number=1, _ti_context_from_server=None)
    assert _evaluate_retry_policy(ti, error, Mock(), own).action == RetryAction.RETRY
    assert len(policy.answers) == 1
