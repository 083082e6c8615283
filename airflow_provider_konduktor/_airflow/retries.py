"""Predict whether Airflow will retry a task, which it decides only after the operator has raised.

The operator needs the answer earlier: it leaves its job running only if another try will adopt it.
"""

from concurrent.futures import Future
from typing import Any

from airflow.sdk import Context, RetryAction, RetryDecision, RetryPolicy
from airflow.sdk.exceptions import AirflowFailException


def was_cleared_since(max_tries: int, context: Context) -> bool:
    """Return whether the task was cleared since it had this `max_tries`. A retry leaves it unchanged."""
    return max_tries != context["ti"].max_tries


def will_retry(error: BaseException, context: Context) -> bool:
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
