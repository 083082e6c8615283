"""Expand a mapped task without a DAG run, for `render_dag`.

Airflow has no public way to do that.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator
from airflow.sdk.definitions.xcom_arg import PlainXComArg

from airflow_provider_konduktor._core.manifests.inputs import PLACEHOLDER


def xcom_source(reference: Any) -> tuple[str, str] | None:
    """Return the task id and the key of an XComArg, unless it is derived, as by `map` or `zip`."""
    return (reference.operator.task_id, reference.key) if isinstance(reference, PlainXComArg) else None


def instances(
    task: Any, kind: type[BaseOperator], resolve: Callable[[Any], Any]
) -> Iterator[tuple[str, Any]]:
    """Yield a label and an operator for each instance of a task, if its class is `kind`."""
    if isinstance(task, kind):
        yield task.task_id, task
    elif isinstance(task, MappedOperator) and issubclass(task.operator_class, kind):
        decorated = hasattr(task, "op_kwargs_expand_input")
        for index, kwargs in enumerate(_expand(task._get_specified_expand_input().value, resolve)):
            yield f"{task.task_id}[{index}]", task.unmap({"op_kwargs": kwargs} if decorated else kwargs)


def _expand(expand_input: Any, resolve: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """Return the arguments of each instance, counting a list that only a run knows as one entry."""

    def value_or(value: Any, default: Any) -> Any:
        resolved = resolve(value) if isinstance(value, XComArg) else value
        return default if resolved is PLACEHOLDER else resolved

    if not isinstance(expand_input, Mapping):
        return [dict(value_or(kwargs, {})) for kwargs in value_or(expand_input, [{}])]
    arguments = (value_or(value, [PLACEHOLDER]) for value in expand_input.values())
    choices = (value.items() if isinstance(value, Mapping) else value for value in arguments)
    return [dict(zip(expand_input, values, strict=True)) for values in product(*choices)]
