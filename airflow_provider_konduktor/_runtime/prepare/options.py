"""Hold the arguments of an operator that takes a spec, for its run-time code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG

from airflow_provider_konduktor._core.spec.function import FunctionCall
from airflow_provider_konduktor._runtime.prepare.xcom_pulls import Pulls


@dataclass(frozen=True)
class SpecOptions:
    """The arguments that `KonduktorLaunchOperator` describes, and a few facts about the task.

    Attributes:
        serves: Whether the spec must describe a server, and not a job.
        rendering_error: The error that came while Airflow had the arguments rendered, if one did.
        pulls: The XComs that templates have pulled so far.
        pack_call: Returns the function that the job runs, for a task of `@task.konduktor`.
        function_arguments: That function's arguments, which Airflow itself renders.
    """

    spec: Any
    envs: Any
    overrides: Any
    secret_envs: Mapping[str, str] | None
    konduktor_conn_id: str | None
    namespace: str | None
    storage_conn_id: str | None
    wait_for_completion: bool
    deferrable: bool
    startup_timeout: float | None
    execution_timeout: timedelta | None
    task_id: str
    params: Any
    dag: DAG | None
    serves: bool
    rendering_error: Exception | None
    pulls: Pulls
    pack_call: Callable[[Mapping[str, Any]], FunctionCall | None]
    function_arguments: Any
