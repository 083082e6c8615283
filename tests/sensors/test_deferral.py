"""Tests the timeout with which JobSetSensor defers, and how a sensor ends after it has resumed."""

from unittest.mock import Mock

import pytest
from airflow.sdk.bases.operator import TriggerFailureReason
from airflow.sdk.exceptions import AirflowSkipException, TaskDeferralError, TaskDeferred

from airflow_provider_konduktor import ClusterError, DeploymentSensor, JobSetSensor
from tests.support.servers import Store


def context_of(sensor):
    return {"ti": Mock(), "task": sensor, "task_state_store": {}}


@pytest.mark.parametrize(("timeout", "deferral"), [(3, 10), (60, 60)])
def test_a_short_timeout_is_raised_to_the_minimum_deferral(hook, timeout, deferral):
    where = {"name": "theirs", "konduktor_conn_id": hook.konduktor_conn_id}
    ti = Mock(dag_id="dag", run_id="run", task_id="sense", map_index=-1)
    context = {"ti": ti, "task_state_store": Store()}
    with pytest.raises(TaskDeferred) as deferred:
        JobSetSensor(task_id="sense", deferrable=True, timeout=timeout, **where).execute(context)
    assert deferred.value.timeout.total_seconds() == deferral


@pytest.mark.parametrize(
    ("sensor", "failure", "raised"),
    [
        (JobSetSensor, {"kind": "ClusterError", "summary": "403"}, ClusterError),
        (JobSetSensor, {"kind": "JobFailed", "summary": "exit code 1"}, AirflowSkipException),
        (DeploymentSensor, {"reason": "ClusterError", "summary": "403"}, ClusterError),
        (DeploymentSensor, {"reason": "Timeout", "summary": "late"}, AirflowSkipException),
    ],
)
def test_soft_fail_skips_only_for_the_jobs_own_failure(sensor, failure, raised):
    soft = sensor(task_id="sense", name="a", soft_fail=True)
    event = {"name": "a", "namespace": "b", "uid": None, "state": "Unknown", "failure": failure}
    with pytest.raises(raised):
        soft.resume_execution("execute_complete", {"event": event}, context_of(soft))


@pytest.mark.parametrize(
    ("error", "raised"),
    [("Trigger failure", TaskDeferralError), (TriggerFailureReason.TRIGGER_TIMEOUT, AirflowSkipException)],
)
def test_soft_fail_skips_for_a_timeout_and_not_for_a_trigger_that_crashed(error, raised):
    soft = JobSetSensor(task_id="sense", name="a", soft_fail=True)
    with pytest.raises(raised):
        soft.resume_execution("__fail__", {"error": error}, context_of(soft))
