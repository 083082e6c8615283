"""From an operator's arguments and its run to a plan."""

from collections import UserDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from airflow.sdk import DAG, Context

from airflow_provider_konduktor._airflow.task_context import airflow_variables
from airflow_provider_konduktor._airflow.templating import redact
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.registry import LOGIN_PREFIX
from airflow_provider_konduktor._core.manifests.secrets import inline_secrets
from airflow_provider_konduktor._core.plan.job import Plan
from airflow_provider_konduktor._core.plan.server import plan_for
from airflow_provider_konduktor._core.spec.layers import Defaults
from airflow_provider_konduktor._core.spec.load import Loaded, load_spec
from airflow_provider_konduktor._core.spec.source import SourceText, is_yaml_text, read_spec
from airflow_provider_konduktor._core.spec.templates import Templates
from airflow_provider_konduktor._core.spec.tree import MAX_DEPTH
from airflow_provider_konduktor._runtime.connection.secret_values import mask_value
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor._runtime.prepare.allowed_paths import allowed_paths, dag_folder
from airflow_provider_konduktor._runtime.prepare.options import SpecOptions
from airflow_provider_konduktor._runtime.prepare.renderer import Renderer, unwrap_spec
from airflow_provider_konduktor.exceptions import SpecError

SPEC_ARGUMENTS = ("spec", "envs", "overrides")


def templates_of(options: SpecOptions, context: Mapping[str, Any]) -> Templates:
    """With the DAG's macros and filters. Never its native rendering: a value is always text."""
    environment = (options.dag or DAG("unassigned")).get_template_env(force_sandboxed=True)
    return Templates(context, environment, options.pulls)


def render_arguments(
    values: dict[str, Any], from_xcom: Collection[str], options: SpecOptions, context: Context
) -> None:
    """Render `values` in place, and have Airflow mask the secrets in them, even if the rendering fails."""
    renderer = Renderer(templates_of(options, context), context)
    try:
        for name, value in values.items():
            if name == "spec":
                values[name] = renderer.spec(value, from_xcom=name in from_xcom)
            elif name not in from_xcom:
                values[name] = renderer.argument(value, name)
        if isinstance(values["namespace"], str):  # A trigger's arguments cannot hold a subclass of str.
            values["namespace"] = str(values["namespace"])
    finally:
        _hide_written_secrets(replace(options, **{name: values[name] for name in SPEC_ARGUMENTS}), context)
        for name, value in values.items():
            if isinstance(value, dict) and redact(value, name, MAX_DEPTH) != redact(value, name):
                values[name] = _DeeplyMasked(value)


class _DeeplyMasked(UserDict[str, Any]):
    """A dict whose rendered field is masked at any depth. Airflow itself stops at five levels."""

    def serialize(self) -> object:
        return redact(self.data, max_depth=MAX_DEPTH)


def _hide_written_secrets(options: SpecOptions, context: Context) -> None:
    """Before Airflow stores the rendered fields. A file's own text is not among those."""
    spec, templated = unwrap_spec(options.spec)
    given = [spec, options.overrides, {"envs": options.envs}]
    text = spec.text if isinstance(spec, SourceText) else spec if is_yaml_text(spec) else ""
    if any(each in text for each in ("secrets", LOGIN_PREFIX, "headers", "@")):
        # As typed too, since a template that fails leaves the text as it is.
        for templates in (None, templates_of(options, context)) if templated else (None,):
            with suppress(SpecError):  # It is raised again when the spec is loaded.
                given += (
                    each.plain() for each in read_spec(spec, dag_folder(options.dag), templates)[0].documents
                )
    for value in inline_secrets(given):
        mask_value(value)
        # YAML indents the lines of a value, so the text does not hold that value as it is.
        lines = value.strip().splitlines()
        if lines[1:] and (start := text.find(lines[0])) >= 0:
            mask_value("\n".join(text[start:].split("\n")[: len(lines)]))


def load(options: SpecOptions, context: Mapping[str, Any], defaults: Defaults) -> Loaded:
    """Read and check the spec. Its `spec`, `envs` and `overrides` must have been rendered already."""
    spec, templated = unwrap_spec(options.spec)
    return load_spec(
        spec,
        folder=dag_folder(options.dag),
        templates=templates_of(options, context) if templated else None,
        envs=options.envs,
        overrides=options.overrides,
        secret_envs=options.secret_envs,
        default_name=options.task_id,
        defaults=defaults,
        serves=options.serves,
        call=options.pack_call(context),
    )


def plan_run(options: SpecOptions, context: Context, settings: Settings, log: Logger) -> Plan:
    """Return the plan for the spec of a task that is running."""
    try:
        if options.rendering_error:
            raise options.rendering_error
        loaded = load(options, context, settings.defaults)
    finally:  # An XCom that was pulled too early is the likeliest cause of an error here.
        for warning in options.pulls.warnings(options.dag, options.task_id):
            log.warning("%s", warning)
    # A server's pods would restart at every run if they had the run's id among their variables.
    variables = {} if options.serves else airflow_variables(context)
    return plan_for(loaded, settings.installation(variables), allowed_paths(options.dag, context))


def origin_of(context: Context) -> dict[str, str]:
    ti = context["ti"]
    mapped = {} if ti.map_index in (None, -1) else {"map-index": str(ti.map_index)}
    return {"dag-id": ti.dag_id, "task-id": ti.task_id, "run-id": ti.run_id} | mapped
