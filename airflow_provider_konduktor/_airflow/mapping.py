"""Expand a mapped task with no DAG run, which Airflow has no public way to do. `render_dag` needs it."""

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
        for index, kwargs in enumerate(_expanded(task._get_specified_expand_input().value, resolve)):
            yield f"{task.task_id}[{index}]", task.unmap({"op_kwargs": kwargs} if decorated else kwargs)


def _expanded(given: Any, resolve: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """Return the arguments of each instance. A list that only a run knows counts as one entry."""

    def known(value: Any, otherwise: Any) -> Any:
        found = resolve(value) if isinstance(value, XComArg) else value
        return otherwise if found is PLACEHOLDER else found

    if not isinstance(given, Mapping):
        return [dict(known(each, {})) for each in known(given, [{}])]
    choices = (known(each, [PLACEHOLDER]) for each in given.values())
    entries = (each.items() if isinstance(each, Mapping) else each for each in choices)
    return [dict(zip(given, values, strict=True)) for values in product(*entries)]
