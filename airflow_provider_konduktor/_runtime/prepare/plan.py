"""From an operator's arguments and its run to a plan."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow.sdk import DAG, Context
from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.execution_time.context import context_to_airflow_vars

from airflow_provider_konduktor._airflow.templating import Renderer, mapped_from_xcom, unwrap_spec
from airflow_provider_konduktor._core.manifests.registry import LOGIN_PREFIX
from airflow_provider_konduktor._core.manifests.secrets import written_secrets
from airflow_provider_konduktor._core.plan.job import Plan
from airflow_provider_konduktor._core.plan.server import plan_for
from airflow_provider_konduktor._core.spec.function import Call
from airflow_provider_konduktor._core.spec.layers import Defaults
from airflow_provider_konduktor._core.spec.load import Loaded, load_spec
from airflow_provider_konduktor._core.spec.source import Excerpt, is_yaml_text, read_spec
from airflow_provider_konduktor._core.spec.templates import Templates
from airflow_provider_konduktor._core.spec.tree import MAX_DEPTH
from airflow_provider_konduktor._runtime.connection.secret_values import mask_value
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor._runtime.prepare.allowed_paths import allowed_paths, dag_folder
from airflow_provider_konduktor.exceptions import SpecError

if TYPE_CHECKING:
    from airflow_provider_konduktor.operators.base import SpecOperator


def templates_of(operator: SpecOperator, context: Mapping[str, Any]) -> Templates:
    """With the DAG's macros and filters. Never its native rendering: a value is always text."""
    environment = (operator.get_dag() or DAG("unassigned")).get_template_env(force_sandboxed=True)
    return Templates(context, environment, operator._pulls)


def render_arguments(operator: SpecOperator, context: Context, resolved_ids: Collection[int]) -> None:
    renderer = Renderer(templates_of(operator, context), context)
    final = {
        name for name in operator._rendered_by_us if mapped_from_xcom(operator, context, name, resolved_ids)
    }
    try:
        operator.spec = renderer.spec(operator.spec, from_xcom="spec" in final)
        for name in operator._rendered_by_us[1:]:
            if name not in final:
                setattr(operator, name, renderer.argument(getattr(operator, name), name))
        if isinstance(operator.namespace, str):  # A trigger's arguments cannot hold a subclass.
            operator.namespace = str(operator.namespace)
    finally:
        _hide_written_secrets(operator, context)
        for name in operator._rendered_by_us:
            value = getattr(operator, name)
            if isinstance(value, dict) and redact(value, name, MAX_DEPTH) != redact(value, name):
                setattr(operator, name, _DeeplyMasked(value))


class _DeeplyMasked(UserDict[str, Any]):
    """A dict whose rendered field is masked at any depth. Airflow itself stops at five levels."""

    def serialize(self) -> object:
        return redact(self.data, max_depth=MAX_DEPTH)


def _hide_written_secrets(operator: SpecOperator, context: Context) -> None:
    """Before Airflow stores the rendered fields. A file's own text is not among those."""
    spec, templated = unwrap_spec(operator.spec)
    given = [spec, operator.overrides, {"envs": operator.envs}]
    text = spec.text if isinstance(spec, Excerpt) else spec if is_yaml_text(spec) else ""
    if any(each in text for each in ("secrets", LOGIN_PREFIX, "headers", "@")):
        # As typed too, since a template that fails leaves the text as it is.
        for templates in (None, templates_of(operator, context)) if templated else (None,):
            with suppress(SpecError):  # It is raised again when the spec is loaded.
                given += (
                    each.plain() for each in read_spec(spec, dag_folder(operator), templates)[0].documents
                )
    for value in written_secrets(given):
        mask_value(value)
        # YAML indents the lines of a value, so the text does not hold that value as it is.
        lines = value.strip().splitlines()
        if lines[1:] and (start := text.find(lines[0])) >= 0:
            mask_value("\n".join(text[start:].split("\n")[: len(lines)]))


def load(
    operator: SpecOperator,
    arguments: Mapping[str, Any],
    templates: Templates,
    defaults: Defaults,
    call: Call | None,
) -> Loaded:
    """`arguments` holds spec, envs and overrides, already rendered."""
    spec, templated = unwrap_spec(arguments["spec"])
    return load_spec(
        spec,
        folder=dag_folder(operator),
        templates=templates if templated else None,
        envs=arguments["envs"],
        overrides=arguments["overrides"],
        secret_envs=operator.secret_envs,
        default_name=operator.task_id,
        defaults=defaults,
        serves=operator._serves,
        call=call,
    )


def plan_run(operator: SpecOperator, context: Context, settings: Settings) -> Plan:
    try:
        if operator._rendering_error:
            raise operator._rendering_error
        arguments = {name: getattr(operator, name) for name in operator._rendered_by_us}
        loaded = load(
            operator, arguments, templates_of(operator, context), settings.defaults, operator._call(context)
        )
    finally:  # A pull that came too soon is the likeliest cause of an error here.
        for warning in operator._pulls.warnings(operator):
            operator.log.warning("%s", warning)
    # A server's pods would restart for each run that they were told of.
    installation = settings.installation(
        {} if operator._serves else context_to_airflow_vars(context, in_env_var_format=True)
    )
    return plan_for(loaded, installation, allowed_paths(operator, context))


def origin_of(context: Context) -> dict[str, str]:
    ti = context["ti"]
    mapped = {} if ti.map_index in (None, -1) else {"map-index": str(ti.map_index)}
    return {"dag-id": ti.dag_id, "task-id": ti.task_id, "run-id": ti.run_id} | mapped
