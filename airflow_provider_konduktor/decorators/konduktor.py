"""Define the `@task.konduktor` decorator.

Airflow parses DAG files all day, so whatever only a run needs is imported inside the method that needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_konduktor._core.spec.function import FunctionCall


class KonduktorDecoratedOperator(DecoratedOperator, KonduktorLaunchOperator):
    """Call a function on every rank of a job, and return the value from rank 0.

    It also takes the other arguments of `KonduktorLaunchOperator`. See docs/guides/writing-dags.md.

    Args:
        spec: A task file that describes the job, as for `KonduktorLaunchOperator`. It needs no `run`.
        torchrun: If true, call the function under torchrun, once for each GPU.
    """

    custom_operator_name = "@task.konduktor"
    keeps_all_rendering_errors = True
    template_fields: Sequence[str] = (
        *KonduktorLaunchOperator.template_fields,
        *DecoratedOperator.template_fields,
    )
    template_fields_renderers = (
        KonduktorLaunchOperator.template_fields_renderers | DecoratedOperator.template_fields_renderers
    )

    def __init__(
        self, *, spec: Any = None, torchrun: bool = False, multiple_outputs: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(spec={} if spec is None else spec, **kwargs)
        if not self.wait_for_completion:
            raise ValueError("@task.konduktor returns a value, so wait_for_completion cannot be false.")
        self.torchrun = torchrun
        self.multiple_outputs = multiple_outputs

    def _pack_call(self, context: Mapping[str, Any]) -> FunctionCall:
        from airflow_provider_konduktor._core.spec.function import FunctionCall
        from airflow_provider_konduktor._runtime.prepare.function_payload import pack

        map_index = getattr(context.get("ti"), "map_index", None)
        is_mapped = isinstance(map_index, int) and map_index >= 0
        payload = pack(self.python_callable, list(self.op_args), self.op_kwargs, context, is_mapped)
        return FunctionCall(payload, self.torchrun)

    def publish_result(self, context: Context, summary: dict[str, Any]) -> Any:
        from airflow_provider_konduktor._runtime.reporting import update_outlet_events

        update_outlet_events(context, summary)
        for key, value in summary.items():
            if self.do_xcom_push and key != "result":
                context["ti"].xcom_push(f"job.{key}", value)
        return summary["result"]


def konduktor_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> TaskDecorator:
    """Turn a function into a task that runs on the cluster.

    Airflow offers this as `@task.konduktor`. It takes the arguments of `KonduktorDecoratedOperator`.
    """
    return task_decorator_factory(
        python_callable, decorated_operator_class=KonduktorDecoratedOperator, **kwargs
    )
