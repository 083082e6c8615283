"""Render the templates in an operator's arguments.

Airflow's own rendering would let a value add YAML keys, and would render a value from an XCom a second time.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from airflow_provider_konduktor._airflow.templating import LiteralValue, ResolveMixin
from airflow_provider_konduktor._core.shell.values import Value
from airflow_provider_konduktor._core.spec.source import is_yaml_text
from airflow_provider_konduktor._core.spec.templates import Templates, is_lone_expression
from airflow_provider_konduktor._core.spec.text import XComText
from airflow_provider_konduktor._core.spec.tree import Node
from airflow_provider_konduktor.exceptions import SpecError


class Renderer:
    """A renderer for the text that the DAG's author wrote.

    Values from an XCom or from `literal()` are never rendered.
    """

    def __init__(
        self, templates: Templates, context: Any, resolve: Callable[[Any], Any] | None = None
    ) -> None:
        self._templates = templates
        self._resolve = resolve or (lambda reference: reference.resolve(context))

    def spec(self, spec: Any, from_xcom: bool = False) -> Any:
        """Render the `spec` argument.

        YAML text that the author wrote is rendered later, when it is read, as a file is. YAML text from
        anywhere else is wrapped as a literal, so that it is never rendered.
        """
        if isinstance(spec, LiteralValue) or (is_yaml_text(spec) and not from_xcom):
            return spec
        if not from_xcom:
            original = spec
            spec = self.argument(original, "spec")
            is_path = isinstance(original, str) and not is_lone_expression(original)
            if (is_path or isinstance(original, os.PathLike)) and is_yaml_text(spec):
                raise SpecError(
                    f"spec is the path {original}, and a value that was put into it holds a line break."
                )
        return LiteralValue(spec) if is_yaml_text(spec) else spec

    def argument(self, value: Any, name: str) -> Any:
        if isinstance(value, str):
            return self._templates.argument(value, name)
        Node.of(value, name)  # This rejects a value that is too deep or too large.
        return self._value(value, name)

    def _value(self, value: Any, where: str) -> Any:
        if isinstance(value, LiteralValue):
            return value.value
        if isinstance(value, ResolveMixin):
            if (resolved := self._resolve(value)) is None:
                raise SpecError(f"{where} is None: {value} gave no value.")
            return XComText.of([Value(resolved)]) if isinstance(resolved, str) else resolved
        if isinstance(value, str | os.PathLike):
            return self._templates.string(os.fspath(value), where)
        if isinstance(value, Mapping):
            return {key: self._value(item, f"{where}.{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._value(item, where) for item in value]
        return value


def unwrap_spec(spec: Any) -> tuple[Any, bool]:
    """Return the spec without any `literal()` around it, and whether its text or file is a template."""
    return (spec.value, False) if isinstance(spec, LiteralValue) else (spec, True)
