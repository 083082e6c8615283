"""From an operator's arguments and its run to a plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import DAG, Context
from airflow.sdk.configuration import conf
from airflow.sdk.execution_time.context import context_to_airflow_vars

from airflow_provider_konduktor.hooks.connection import Settings
from airflow_provider_konduktor.jobs.plan import Plan
from airflow_provider_konduktor.spec.layers import Defaults
from airflow_provider_konduktor.spec.load import LoadedManifest, LoadedTask, load_spec
from airflow_provider_konduktor.spec.templates import Templates
from airflow_provider_konduktor.templating import Renderer, mapped_from_xcom, unwrap_spec

if TYPE_CHECKING:
    from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator

RENDERED_BY_US = ("spec", "envs", "overrides", "namespace")


def templates_of(operator: KonduktorLaunchOperator, context: Mapping[str, Any]) -> Templates:
    """With the DAG's macros and filters. Never its native rendering: a value is always text."""
    environment = (operator.get_dag() or DAG("unassigned")).get_template_env(force_sandboxed=True)
    return Templates(context, environment, operator._pulls)


def render_arguments(
    operator: KonduktorLaunchOperator, context: Context, resolved_ids: Collection[int]
) -> None:
    renderer = Renderer(templates_of(operator, context), context)
    final = {name for name in RENDERED_BY_US if mapped_from_xcom(operator, context, name, resolved_ids)}
    operator.spec = renderer.spec(operator.spec, from_xcom="spec" in final)
    for name in RENDERED_BY_US[1:]:
        if name not in final:
            setattr(operator, name, renderer.argument(getattr(operator, name), name))


def load(
    operator: KonduktorLaunchOperator, arguments: Mapping[str, Any], templates: Templates, defaults: Defaults
) -> LoadedTask | LoadedManifest:
    """`arguments` holds spec, envs and overrides, already rendered."""
    spec, templated = unwrap_spec(arguments["spec"])
    return load_spec(
        spec,
        folder=_dag_folder(operator),
        templates=templates if templated else None,
        envs=arguments["envs"],
        overrides=arguments["overrides"],
        default_name=operator.task_id,
        defaults=defaults,
    )


def plan_run(operator: KonduktorLaunchOperator, context: Context, settings: Settings) -> Plan:
    try:
        if operator._rendering_error:
            raise operator._rendering_error
        arguments = {name: getattr(operator, name) for name in RENDERED_BY_US}
        loaded = load(operator, arguments, templates_of(operator, context), settings.defaults)
    finally:  # A pull that came too soon is the likeliest cause of an error here.
        for warning in operator._pulls.warnings(operator):
            operator.log.warning("%s", warning)
    site = settings.site(context_to_airflow_vars(context, in_env_var_format=True))
    return Plan(loaded, site, _allowed_paths(operator, context))


def origin_of(context: Context) -> dict[str, str]:
    ti = context["ti"]
    mapped = {} if ti.map_index in (None, -1) else {"map-index": str(ti.map_index)}
    return {"dag-id": ti.dag_id, "task-id": ti.task_id, "run-id": ti.run_id} | mapped


def _dag_folder(operator: KonduktorLaunchOperator) -> Path:
    dag = operator.get_dag()
    return Path(dag.folder).absolute() if dag else Path.cwd()


def _allowed_paths(operator: KonduktorLaunchOperator, context: Context) -> list[Path]:
    """A run's conf can choose the workdir, and must not be able to send out the worker's own files."""
    # Under dag.test() there is no bundle.
    bundle, folder = getattr(context["ti"], "bundle_instance", None), _dag_folder(operator).resolve()
    roots = [folder, Path(bundle.path if bundle else conf.get("core", "dags_folder") or folder)]
    repository = [path for path in (folder, *folder.parents) if (path / ".git").exists()][:1]
    allowed = conf.get("konduktor", "allowed_paths", fallback="") or ""
    return (
        roots + repository + [Path(path.strip()).expanduser() for path in allowed.split(",") if path.strip()]
    )
