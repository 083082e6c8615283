"""Defer tasks by writing to Airflow's database, since running 1,000 on workers takes half an hour."""

import json
import uuid
from types import SimpleNamespace
from unittest.mock import patch

from airflow_provider_konduktor.triggers.jobset import JobSetTrigger
from benchmarks.sweeps import Trigger
from tests.support.airflow_server import Airflow
from tests.support.kube import Kube

INSERT_DEFERRED_TASK = """
with made as (insert into trigger (classpath, kwargs, created_date) values (%s, %s, now()) returning id)
insert into task_instance (
    id, dag_id, run_id, task_id, map_index, state, try_number, pool, pool_slots, queue, priority_weight,
    dag_version_id, trigger_id, next_method
)
select %s, dag_id, run_id, task_id, %s, 'deferred', 1, pool, pool_slots, queue, priority_weight,
    dag_version_id, made.id, 'execute_complete'
from task_instance, made where run_id = %s and map_index = -1
"""
INSERT_XCOM = """
insert into xcom (dag_run_id, dag_id, run_id, task_id, map_index, key, value, timestamp)
select id, dag_id, run_id, 'train', %s, %s, %s, now() from dag_run where run_id = %s
"""


def defer(airflow: Airflow, kube: Kube, triggers: list[Trigger]) -> None:
    """Insert one deferred task instance for each trigger, as the map indexes of a task in a paused DAG.

    They are inserted in one transaction, so the triggerer finds them all at once.
    """
    run = airflow.start("rows", kube)
    statements, values = [], []
    for index, (classpath, arguments) in enumerate(triggers):
        ti = SimpleNamespace(id=uuid.uuid4(), dag_id="", run_id="", task_id="", map_index=index)
        statements.append(INSERT_DEFERRED_TASK)
        values += [classpath, json.dumps(arguments), str(ti.id), index, run.run_id]
        if arguments.get("owns_job"):
            with patch("airflow.sdk.BaseXCom.set") as set_xcom:
                JobSetTrigger(**arguments).begin_wait(ti, None)
            for xcom in (call.kwargs for call in set_xcom.call_args_list):
                statements.append(INSERT_XCOM)
                values += [index, xcom["key"], json.dumps(xcom["value"]), run.run_id]
    airflow.database(";".join(statements), *values)
