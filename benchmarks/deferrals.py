"""Defer tasks by writing Airflow's rows, since a worker for each of a thousand would take half an hour."""

import json
import uuid
from types import SimpleNamespace
from unittest.mock import patch

from airflow_provider_konduktor.triggers.jobset import JobSetTrigger
from benchmarks.sweeps import Trigger
from tests.support.airflow_server import Airflow
from tests.support.kube import Kube

DEFER = """
with made as (insert into trigger (classpath, kwargs, created_date) values (%s, %s, now()) returning id)
insert into task_instance (
    id, dag_id, run_id, task_id, map_index, state, try_number, pool, pool_slots, queue, priority_weight,
    dag_version_id, trigger_id, next_method
)
select %s, dag_id, run_id, task_id, %s, 'deferred', 1, pool, pool_slots, queue, priority_weight,
    dag_version_id, made.id, 'execute_complete'
from task_instance, made where run_id = %s and map_index = -1
"""
OPEN_WAIT = """
insert into xcom (dag_run_id, dag_id, run_id, task_id, map_index, key, value, timestamp)
select id, dag_id, run_id, 'train', %s, %s, %s, now() from dag_run where run_id = %s
"""


def defer(airflow: Airflow, kube: Kube, triggers: list[Trigger]) -> None:
    """As the map indexes of one task, whose DAG is paused. The triggerer finds them all at once."""
    run, statements, values = airflow.start("rows", kube), [], []
    for index, (path, arguments) in enumerate(triggers):
        ti = SimpleNamespace(id=uuid.uuid4(), dag_id="", run_id="", task_id="", map_index=index)
        statements.append(DEFER)
        values += [path, json.dumps(arguments), str(ti.id), index, run.run_id]
        if arguments.get("owns_job"):
            with patch("airflow.sdk.BaseXCom.set") as set_xcom:
                JobSetTrigger(**arguments).begin_wait(ti, None)
            for xcom in (call.kwargs for call in set_xcom.call_args_list):
                statements.append(OPEN_WAIT)
                values += [index, xcom["key"], json.dumps(xcom["value"]), run.run_id]
    airflow.database(";".join(statements), *values)
