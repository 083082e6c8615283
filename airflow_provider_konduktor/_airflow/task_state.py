"""Ask Airflow for the state of a task instance.

A worker has a public method for that. A trigger has none that is async, so it sends the supervisor the same
request that the public method sends.
"""

from typing import Any

from airflow.sdk.execution_time import comms, task_runner

from airflow_provider_konduktor._airflow import supervisor

# The task instance does not exist, as after its DAG run was deleted.
MISSING = "missing"
# Airflow will not run a task in one of these states again, unless a person clears it.
ENDED = ("success", "failed", "skipped", "upstream_failed", "removed", MISSING)
# Reasons to stop a job, as they follow "because" in the task's log.
CLEARED = "the task was cleared"
TIMED_OUT = "execution_timeout has passed"

States = dict[str, dict[str, str | None]]


def describe_end(state: str | None) -> str:
    """Return the reason to stop the job of a task that was ended from outside."""
    return "the task's run was deleted" if state == MISSING else f"the task was marked {state}"


def read_state(own_ti: Any, dag_id: str, run_id: str, task_id: str, map_index: int | None) -> str | None:
    """Return the state of any task instance, from the worker of `own_ti`.

    A task that was cleared has the state None.
    """
    return _only_state(own_ti.get_task_states(**_filter(dag_id, run_id, task_id, map_index)))


async def read_state_in_trigger(ti: Any) -> str | None:
    filters = _filter(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
    return _only_state(await read_states_in_trigger(**filters))


async def read_states_in_trigger(**filters: Any) -> States:
    """Return the states by run id, and then by task id or, for a mapped task, `<task id>_<map index>`."""
    with supervisor.open_request():
        answer: Any = await task_runner.SUPERVISOR_COMMS.asend(comms.GetTaskStates(**filters))
    return dict(answer.task_states)


def _filter(dag_id: str, run_id: str, task_id: str, map_index: int | None) -> dict[str, Any]:
    index = -1 if map_index is None else map_index
    return {"dag_id": dag_id, "run_ids": [run_id], "task_ids": [task_id], "map_index": index}


def _only_state(states: States) -> str | None:
    return next((state for run in states.values() for state in run.values()), MISSING)
