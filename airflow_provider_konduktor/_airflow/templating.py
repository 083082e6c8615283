"""Take over the rendering of some of an operator's template fields.

Airflow renders a field as text, so a value with a line break in it could add keys to a task file, and it
renders a value that came from an XCom as a template. The public `render_template_fields` is bypassed by
mapped tasks, so `CustomRendering` overrides the private method that both kinds of task call.
"""

from collections.abc import Collection, Iterable
from typing import Any, ClassVar

from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.definitions._internal.expandinput import ListOfDictsExpandInput
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.definitions._internal.templater import LiteralValue
from jinja2 import Environment

# LiteralValue is what `literal()` returns, and ResolveMixin is the base of XComArg and of a DAG's params.
__all__ = ["CustomRendering", "LiteralValue", "ResolveMixin", "redact"]


class CustomRendering(BaseOperator):
    """An operator that renders its `custom_fields` itself, and leaves its other template fields to Airflow.

    Attributes:
        rendering_error: An error from rendering, which is kept and not raised. It matters only when a job is
            created, and a job that is running must still be followed to its end.
        keeps_all_rendering_errors: Whether an error in a field that Airflow renders is kept too.
    """

    custom_fields: ClassVar[tuple[str, ...]]
    keeps_all_rendering_errors: ClassVar[bool] = False
    rendering_error: Exception | None = None

    def _render_custom_fields(self, context: Context, from_xcom: Collection[str]) -> None:
        """Render the custom fields in place.

        The fields named in `from_xcom` are data, and must not be rendered.
        """
        raise NotImplementedError

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: Environment,
        seen_oids: set[int],
    ) -> None:
        if parent is self:
            template_fields = [name for name in template_fields if name not in self.custom_fields]
            # Airflow does not render an object whose id is in this set.
            seen_oids |= {id(value) for value in self._function_kwargs_from_xcom(context)}
            from_xcom = [name for name in self.custom_fields if self._is_from_xcom(name, context, seen_oids)]
            try:
                self._render_custom_fields(context, from_xcom)
            except Exception as error:
                self.rendering_error = error
        try:
            super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)
        except Exception as error:
            if not self.keeps_all_rendering_errors:
                raise
            self.rendering_error = error

    def _mapped_task(self, context: Context) -> Any:
        """Return the DAG's own task object, of which a running mapped task is only a copy."""
        return context["dag"].task_dict.get(self.task_id) if "dag" in context else None

    def _is_from_xcom(self, name: str, context: Context, resolved_ids: Collection[int]) -> bool:
        """Return whether a field came from an XCom, which Airflow itself records only for `expand`."""
        value, mapped = getattr(self, name), self._mapped_task(context)
        source = getattr(mapped, "expand_input", None)
        if not isinstance(source, ListOfDictsExpandInput):
            return id(value) in resolved_ids
        from_partial = value is mapped.partial_kwargs.get(name) or isinstance(value, ResolveMixin)
        return _expands_xcom_kwargs(source, context) and not from_partial

    def _function_kwargs_from_xcom(self, context: Context) -> list[Any]:
        """Return the values that expand_kwargs gave a decorated function from an XCom."""
        mapped = self._mapped_task(context)
        if not _expands_xcom_kwargs(getattr(mapped, "op_kwargs_expand_input", None), context):
            return []
        shared, given = mapped.partial_kwargs["op_kwargs"], getattr(self, "op_kwargs", {})
        return [value for key, value in given.items() if key not in shared or value is not shared[key]]


def _expands_xcom_kwargs(source: Any, context: Any) -> bool:
    if not isinstance(source, ListOfDictsExpandInput):
        return False
    return isinstance(source.value, XComArg) or isinstance(source.value[context["ti"].map_index], XComArg)
