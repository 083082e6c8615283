"""Find the tasks that take a task's XComs: as an XComArg, in a template or in their Python function.

Airflow keeps only the dependency between two tasks, and not the keys that led to it.
"""

import ast
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator
from jinja2 import Environment, TemplateSyntaxError, nodes

PULL_ARGUMENTS = ("task_ids", "dag_id", "key")


def xcom_readers(task: Any) -> Iterator[tuple[str, str]]:
    """Yield the id of each downstream task that takes an XCom of `task`, with the XCom's key."""
    jinja = task.dag.get_template_env()
    for reader in task.get_flat_relatives(upstream=False):
        function = getattr(reader, "python_callable", None)
        if isinstance(reader, MappedOperator):
            arguments: list[Any] = [reader.partial_kwargs, reader._get_specified_expand_input().value]
            function = reader.partial_kwargs.get("python_callable", function)
        else:
            arguments = [getattr(reader, name, None) for name in reader.template_fields]
        references = [(source.task_id, key) for source, key in XComArg.iter_xcom_references(arguments)]
        references += [pull for text in _strings(arguments) for pull in _template_pulls(jinja, text)]
        references += _function_pulls(function, task.task_id)
        yield from ((reader.task_id, key) for task_id, key in references if task_id == task.task_id)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _template_pulls(jinja: Environment, text: str) -> Iterator[tuple[str, str]]:
    """Yield the task id and the key of each `xcom_pull` in a template.

    Airflow also turns an XComArg in an f-string into such a call.
    """
    with suppress(TemplateSyntaxError):  # The task that has the template reports its errors.
        for call in jinja.parse(text).find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and call.node.attr == "xcom_pull":
                given = dict(zip(PULL_ARGUMENTS, call.args, strict=False))
                given |= {keyword.key: keyword.value for keyword in call.kwargs}
                keys = _literals(given.get("key")) or ["return_value"]
                yield from ((task_id, key) for task_id in _literals(given.get("task_ids")) for key in keys)


def _literals(expression: nodes.Expr | None) -> list[str]:
    """Return the constants in an expression, such as each item of a list, or "a." in `"a." ~ name`."""
    found = [expression, *expression.find_all(nodes.Const)] if expression else []
    return [str(each.value) for each in found if isinstance(each, nodes.Const)]


def _function_pulls(function: Any, task_id: str) -> Iterator[tuple[str, str]]:
    """Yield the task id and the key of each `xcom_pull` in a function's source.

    If a call's task id is not a literal, this assumes `task_id`. If its key is not a literal, this assumes
    the return value.
    """
    with suppress(TypeError, OSError, SyntaxError):  # A builtin has no source, and a lambda's may not parse.
        source = inspect.getsource(function)
        # The `if` lets an indented function parse, whatever the indentation of its strings.
        for call in ast.walk(ast.parse(f"if True:\n{source}" if source[0].isspace() else source)):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "xcom_pull":
                given: dict[str | None, ast.expr] = dict(zip(PULL_ARGUMENTS, call.args, strict=False))
                given |= {keyword.arg: keyword.value for keyword in call.keywords}
                keys = _values(given.get("key"), "return_value")
                yield from (
                    (pulled, key) for pulled in _values(given.get("task_ids"), task_id) for key in keys
                )


def _values(expression: ast.expr | None, default: str) -> list[str]:
    """Return each item of a list, or the one value, with `default` in place of what is not a string."""
    items = expression.elts if isinstance(expression, ast.List | ast.Tuple) else [expression]
    values = [item.value if isinstance(item, ast.Constant) else None for item in items]
    return [value if isinstance(value, str) else default for value in values]
