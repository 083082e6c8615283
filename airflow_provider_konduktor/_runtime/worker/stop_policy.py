"""Whether a try that ends early takes its job with it. SIGTERM does not say who sent it, so we ask."""

import threading
from concurrent.futures import Future
from typing import Any

from airflow.sdk import Context, RetryAction, RetryDecision, RetryPolicy
from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTerminated, AirflowTaskTimeout

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.session import Interrupted
from airflow_provider_konduktor._runtime.worker.submission_record import SubmissionRecord

RUNNING, REPLACED, UNHEARD = "running", "replaced", "unheard"


def own_state(context: Context) -> str | None:
    """The task's state, REPLACED if a later try is the one that runs, or UNHEARD if Airflow does not say."""
    ti = context["ti"]
    try:
        state = task_state.read_state(ti, ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
        # The store no longer answers a try that Airflow has given up on.
        return REPLACED if state == RUNNING and not SubmissionRecord.load(context) else state
    except Exception:
        return UNHEARD


def _own_state_in_haste(error: Interrupted, context: Context) -> str | None:
    answer = Future[str | None]()
    threading.Thread(target=lambda: answer.set_result(own_state(context)), daemon=True).start()
    try:
        return answer.result(timings.task_state_timeout)
    except TimeoutError:
        # With a retry left, no answer means that the job goes on, so giving up early gains nothing.
        return answer.result() if _will_retry(error, context) else UNHEARD


def ended_from_outside(state: str | None) -> str | None:
    """In words, if a person or the end of its run has ended the task."""
    if state == "restarting":
        return task_state.CLEARED
    return task_state.describe_end(state) if state in task_state.ENDED else None


def reason_to_stop(error: BaseException, context: Context) -> str | None:
    """None if another try will come and adopt the job."""
    if isinstance(error, AirflowTaskTimeout):
        return task_state.TIMED_OUT
    if isinstance(error, AirflowTaskTerminated):
        return str(error)
    state = _own_state_in_haste(error, context) if isinstance(error, Interrupted) else own_state(context)
    if state in (RUNNING, UNHEARD):
        return None if _will_retry(error, context) else "the task has failed, and will not be tried again"
    return ended_from_outside(state)


def _will_retry(error: BaseException, context: Context) -> bool:
    """As Airflow will decide it, once this error has left the operator."""
    ti: Any = context["ti"]
    if isinstance(error, AirflowFailException) or not 0 < ti.try_number <= ti.max_tries:
        return False
    if (policy := getattr(context["task"], "retry_policy", None)) is None:
        return True
    if not isinstance(policy, _EvaluatedOnce):
        task: Any = context["task"]
        policy = task.retry_policy = _EvaluatedOnce(policy)
    try:
        decision = policy.evaluate(error, ti.try_number, ti.max_tries, context)
    except Exception:
        return True
    return bool(decision.action != RetryAction.FAIL)


class _EvaluatedOnce(RetryPolicy):
    """Gives Airflow the decision that the job was kept or stopped by. A policy may not answer alike twice."""

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy = policy
        self._decision = Future[RetryDecision]()

    def evaluate(
        self, exception: BaseException, try_number: int, max_tries: int, context: Context | None = None
    ) -> RetryDecision:
        if not self._decision.done():
            try:
                self._decision.set_result(
                    self._policy.evaluate(
                        exception=exception, try_number=try_number, max_tries=max_tries, context=context
                    )
                )
            except Exception as error:
                self._decision.set_exception(error)
        return self._decision.result()
