"""Decide on a worker whether a try that ends early must stop its job.

The job is left running only if another try will come and adopt it. A worker gets the same SIGTERM whether a
user ended the task or the worker is shutting down, so this module asks Airflow for the task's state.
"""

import threading
from concurrent.futures import Future

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowTaskTerminated, AirflowTaskTimeout

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._airflow.retries import will_retry
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.session import Interrupted
from airflow_provider_konduktor._runtime.submission_record import SubmissionRecord

RUNNING, REPLACED, UNKNOWN = "running", "replaced", "unknown"


def own_state(context: Context) -> str | None:
    """Return the task's state, REPLACED if a later try is running, or UNKNOWN if Airflow does not answer."""
    ti = context["ti"]
    try:
        state = task_state.read_state(ti, ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
        # The task state store returns nothing to a try that Airflow has given up on.
        return REPLACED if state == RUNNING and not SubmissionRecord.load(context) else state
    except Exception:
        return UNKNOWN


def _own_state_after_sigterm(error: Interrupted, context: Context) -> str | None:
    """Return the task's state, waiting only briefly if the job would be stopped without an answer."""
    answer = Future[str | None]()
    threading.Thread(target=lambda: answer.set_result(own_state(context)), daemon=True).start()
    try:
        return answer.result(timings.task_state_timeout)
    except TimeoutError:
        # If a retry is left, UNKNOWN leaves the job running, so giving up early would gain nothing.
        return answer.result() if will_retry(error, context) else UNKNOWN


def ended_from_outside(state: str | None) -> str | None:
    """Return the reason to stop the job if a user or the end of the DAG run has ended the task."""
    if state == "restarting":
        return task_state.CLEARED
    return task_state.describe_end(state) if state in task_state.ENDED else None


def reason_to_stop(error: BaseException, context: Context) -> str | None:
    """Return why the job must be stopped, or None if another try will come and adopt it."""
    if isinstance(error, AirflowTaskTimeout):
        return task_state.TIMED_OUT
    if isinstance(error, AirflowTaskTerminated):
        return str(error)
    state = _own_state_after_sigterm(error, context) if isinstance(error, Interrupted) else own_state(context)
    if state in (RUNNING, UNKNOWN):
        return None if will_retry(error, context) else "the task has failed, and will not be tried again"
    return ended_from_outside(state)
