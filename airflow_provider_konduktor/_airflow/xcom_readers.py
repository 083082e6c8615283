"""Find the tasks that take a task's XComs in their arguments, as an XComArg or with a template.

Airflow keeps only the dependency between two tasks, and not the keys that led to it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator
from jinja2 import Environment, TemplateSyntaxError, nodes


def xcom_readers(task: Any) -> Iterator[tuple[str, str]]:
    """Yield the id of each downstream task whose arguments take an XCom of `task`, with the XCom's key."""
    jinja = task.dag.get_template_env()
    for reader in task.get_flat_relatives(upstream=False):
        if isinstance(reader, MappedOperator):
            arguments: list[Any] = [reader.partial_kwargs, reader._get_specified_expand_input().value]
        else:
            arguments = [getattr(reader, name, None) for name in reader.template_fields]
        references = [(source.task_id, key) for source, key in XComArg.iter_xcom_references(arguments)]
        references += [pull for text in _strings(arguments) for pull in _pulls(jinja, text)]
        yield from ((reader.task_id, key) for task_id, key in references if task_id == task.task_id)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _pulls(jinja: Environment, text: str) -> Iterator[tuple[str, str]]:
    """Yield the task id and the key of each `xcom_pull` in a template.

    Airflow also turns an XComArg in an f-string into such a call.
    """
    with suppress(TemplateSyntaxError):  # The task that has the template reports its errors.
        for call in jinja.parse(text).find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and call.node.attr == "xcom_pull":
                given = dict(zip(("task_ids", "dag_id", "key"), call.args, strict=False))
                given |= {keyword.key: keyword.value for keyword in call.kwargs}
                keys = _literals(given.get("key")) or ["return_value"]
                yield from ((task_id, key) for task_id in _literals(given.get("task_ids")) for key in keys)


def _literals(expression: nodes.Expr | None) -> list[str]:
    """Return the constants in an expression, such as each item of a list, or "a." in `"a." ~ name`."""
    found = [expression, *expression.find_all(nodes.Const)] if expression else []
    return [str(each.value) for each in found if isinstance(each, nodes.Const)]
