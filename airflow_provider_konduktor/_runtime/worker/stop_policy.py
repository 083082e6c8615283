"""Decide on a worker whether a try that ends early must stop its job.

The job is left running only if another try will come and adopt it. A worker gets the same SIGTERM whether a
user ended the task or the worker is shutting down, so this module asks Airflow for the task's state.
"""

import threading
from concurrent.futures import Future
from typing import Any

from airflow.sdk import Context, RetryAction, RetryDecision, RetryPolicy
from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTerminated, AirflowTaskTimeout

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.session import Interrupted
from airflow_provider_konduktor._runtime.worker.submission_record import SubmissionRecord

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
        return answer.result() if _will_retry(error, context) else UNKNOWN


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
        return None if _will_retry(error, context) else "the task has failed, and will not be tried again"
    return ended_from_outside(state)


def _will_retry(error: BaseException, context: Context) -> bool:
    """Return whether Airflow will retry the task once the operator has raised `error`."""
    ti: Any = context["ti"]
    if isinstance(error, AirflowFailException) or not 0 < ti.try_number <= ti.max_tries:
        return False
    task: Any = context["task"]
    if (policy := getattr(task, "retry_policy", None)) is None:
        return True
    if not isinstance(policy, _EvaluatedOnce):
        policy = task.retry_policy = _EvaluatedOnce(policy)
    try:
        decision = policy.evaluate(error, ti.try_number, ti.max_tries, context)
    except Exception:
        return True
    return bool(decision.action != RetryAction.FAIL)


class _EvaluatedOnce(RetryPolicy):
    """A wrapper that evaluates a retry policy once, and then repeats its decision.

    A policy may answer differently each time, but Airflow must act on the decision that kept or stopped the
    job.
    """

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy = policy
        self._decision = Future[RetryDecision]()

    def evaluate(
        self, exception: BaseException, try_number: int, max_tries: int, context: Context | None = None
    ) -> RetryDecision:
        if not self._decision.done():
            try:
                decision = self._policy.evaluate(
                    exception=exception, try_number=try_number, max_tries=max_tries, context=context
                )
                self._decision.set_result(decision)
            except Exception as error:
                self._decision.set_exception(error)
        return self._decision.result()
