"""What JobSetSensor asks of Airflow when it defers."""

from unittest.mock import Mock

import pytest
from airflow.sdk.exceptions import TaskDeferred

from airflow_provider_konduktor import JobSetSensor


@pytest.mark.parametrize(("timeout", "deferral"), [(3, 10), (60, 60)])
def test_a_short_timeout_does_not_resume_it_before_airflow_can_take_that(hook, timeout, deferral):
    where = {"name": "theirs", "konduktor_conn_id": hook.konduktor_conn_id}
    ti = Mock(dag_id="dag", run_id="run", task_id="sense", map_index=-1)
    with pytest.raises(TaskDeferred) as deferred:
        JobSetSensor(task_id="sense", deferrable=True, timeout=timeout, **where).execute({"ti": ti})
    assert deferred.value.timeout.total_seconds() == deferral
