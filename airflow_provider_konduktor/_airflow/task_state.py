"""Ask Airflow what has become of a task instance."""

from airflow.sdk.execution_time.comms import GetTaskStates, TaskStatesResult

# It does not exist, as after its run was deleted.
MISSING = "missing"
# Airflow will not run it again unless a person clears it.
ENDED = ("success", "failed", "skipped", "upstream_failed", "removed", MISSING)
CLEARED = "the task was cleared"
TIMED_OUT = "execution_timeout has passed"


def in_words(state: str | None) -> str:
    """For a task that was ended from outside."""
    return "the task's run was deleted" if state == MISSING else f"the task was marked {state}"


def question(dag_id: str, run_id: str, task_id: str, map_index: int | None) -> GetTaskStates:
    index = -1 if map_index is None else map_index
    return GetTaskStates(dag_id=dag_id, run_ids=[run_id], task_ids=[task_id], map_index=index)


def state_in(answer: object) -> str | None:
    """None is a state too: that of a task which was cleared, or which the scheduler has taken back."""
    assert isinstance(answer, TaskStatesResult)
    return next((state for run in answer.task_states.values() for state in run.values()), MISSING)


def ask_state(dag_id: str, run_id: str, task_id: str, map_index: int | None) -> str | None:
    """From a task that is running."""
    from airflow.sdk.execution_time.task_runner import SUPERVISOR_COMMS

    return state_in(SUPERVISOR_COMMS.send(question(dag_id, run_id, task_id, map_index)))
