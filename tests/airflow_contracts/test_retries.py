"""Compares our prediction of a retry with the decision of the installed Airflow's task runner."""

from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
from airflow.sdk import BaseOperator, ExceptionRetryPolicy, RetryAction, RetryRule, TaskInstanceState
from airflow.sdk.execution_time import task_runner

from airflow_provider_konduktor import ClusterError, JobFailed
from airflow_provider_konduktor._airflow.retries import will_retry

FAIL_ON_JOB_FAILED = ExceptionRetryPolicy([RetryRule(exception=JobFailed, action=RetryAction.FAIL)])


@pytest.mark.parametrize("error", [JobFailed("exit 1"), ClusterError("no answer")], ids=["job", "cluster"])
@pytest.mark.parametrize("policy", [None, FAIL_ON_JOB_FAILED], ids=["no policy", "policy"])
def test_with_a_retry_left_we_predict_what_the_task_runner_decides(error, policy):
    task = BaseOperator(task_id="task", retries=1, retry_policy=policy)
    ti = Mock(
        task=task,
        try_number=1,
        max_tries=1,
        start_date=datetime.now(UTC),
        rendered_map_index=None,
        stats_tags={},
    )
    ti._ti_context_from_server = Mock(should_retry=True, max_tries=1)
    context = {"ti": ti, "task": task}
    predicted = will_retry(error, context)
    _, state = task_runner._handle_current_task_failed(ti, error, Mock(), context)
    assert predicted == (state == TaskInstanceState.UP_FOR_RETRY)
    assert predicted == (policy is None or isinstance(error, ClusterError))
