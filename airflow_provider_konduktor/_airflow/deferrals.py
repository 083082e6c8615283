"""Tell a try that resumes from a new try that Airflow starts as if it resumed.

A Clear that finds the task running, as it defers or as it resumes, leaves `next_method` and `next_kwargs`
in Airflow's database. The next try then gets no event, or the event of the try that was cleared.
"""

from datetime import UTC, datetime
from typing import Any

from airflow.sdk import BaseOperator, Context

STORE_KEY = "konduktor.deferred_try"


def record_deferral(context: Context) -> None:
    context["task_state_store"].set(STORE_KEY, context["ti"].try_number)


def another_try_deferred(context: Context) -> bool:
    return context["task_state_store"].get(STORE_KEY) not in (None, context["ti"].try_number)


def start_new_try(operator: BaseOperator, context: Context) -> Any:
    ti: Any = context["ti"]
    # Airflow has kept the cleared try's start, from which execution_timeout would count.
    ti.start_date = datetime.now(UTC)
    return operator.execute(context)
