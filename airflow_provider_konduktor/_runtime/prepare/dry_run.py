"""A dry run: the objects that an operator would create, as YAML."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import yaml
from airflow.sdk import DAG, Context, ParamsDict, macros, timezone  # type: ignore[attr-defined]
from jinja2 import ChainableUndefined, TemplateError

from airflow_provider_konduktor._core.manifests.inputs import PLACEHOLDER
from airflow_provider_konduktor._core.manifests.objects import RenderedObjects
from airflow_provider_konduktor._core.plan.job import PREVIEW_TOKEN
from airflow_provider_konduktor._core.plan.server import plan_for
from airflow_provider_konduktor._runtime.connection.settings import Settings, load_settings
from airflow_provider_konduktor._runtime.prepare.options import SpecOptions
from airflow_provider_konduktor._runtime.prepare.plan import load, templates_of
from airflow_provider_konduktor._runtime.prepare.renderer import Renderer
from airflow_provider_konduktor.exceptions import ClusterError, SpecError


class _AtRunTime(ChainableUndefined):
    def __str__(self) -> str:
        return PLACEHOLDER

    def __call__(self, *_: object, **__: object) -> _AtRunTime:  # type: ignore[override]
        return self

    def get(self, _key: object, default: object = None) -> object:
        return self if default is None else default

    def xcom_pull(self, *_: object, **__: object) -> _AtRunTime:
        return self

    def __getattr__(self, name: str) -> _AtRunTime:
        # Jinja asks a callable about itself before it calls it.
        if name in ("jinja_pass_arg", "unsafe_callable", "alters_data"):
            raise AttributeError(name)
        return super().__getattr__(name)  # type: ignore[return-value]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str(text)))


def preview(options: SpecOptions, given: Mapping[str, Any]) -> str:
    draft, notes = preview_objects(options, given)
    comments = "".join(f"# {line}\n" for note in notes for line in note.splitlines())
    return comments + as_yaml(map(abridged, draft.objects))


def settings_if_any(conn_id: str | None) -> tuple[Settings, list[str]]:
    try:
        return load_settings(conn_id), []
    except ClusterError as error:
        return Settings(), [f"Shown without the connection's defaults. {error}"]


def preview_objects(
    options: SpecOptions,
    given: Mapping[str, Any],
    resolve: Callable[[Any], Any] = lambda _: PLACEHOLDER,
    remedy: str = "Pass it to dry_run.",
) -> tuple[RenderedObjects, list[str]]:
    """Its objects, and all that there is to say of them. `resolve` gives an XCom's value."""
    settings, notes = settings_if_any(options.konduktor_conn_id)
    dag = options.dag
    params = ParamsDict(dag.params if dag else {}).dump() | ParamsDict(options.params).dump()
    context = placeholder_context() | {"dag": dag} | dict(given)
    context["params"] = params | dict(given.get("params", {}))
    renderer = Renderer(templates_of(options, context), context, resolve)
    try:
        arguments = {"spec": renderer.spec(options.spec)}
        for name in ("envs", "overrides"):
            arguments[name] = renderer.argument(getattr(options, name), name)
            if arguments[name] == PLACEHOLDER:
                arguments[name] = None
                notes.append(f"Shown without {name}, which only a run knows.")
        _try_templates(options.function_arguments, options, context)
        loaded = load(replace(options, **arguments), context, settings.defaults)
        plan = plan_for(loaded, settings.installation())
    except SpecError as error:
        raise SpecError("\n".join([str(explained(error, remedy)), *notes])) from None
    namespace = renderer.argument(options.namespace, "namespace") or plan.namespace or settings.namespace
    draft = plan.draft(plan.identity(PREVIEW_TOKEN, namespace or "default"))
    draft.warnings[:0] = options.pulls.warnings(options.dag, options.task_id)
    return draft, [*notes, *draft.warnings, *draft.notes]


def _try_templates(value: Any, options: SpecOptions, context: Mapping[str, Any]) -> None:
    """Those in a decorated function's arguments, which Airflow itself renders."""
    if isinstance(value, list | tuple | set | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _try_templates(each, options, context)
    elif isinstance(value, str) and "{" in value:
        try:
            (options.dag or DAG("unassigned")).get_template_env().from_string(value).render(context)
        except Exception as error:
            if isinstance(error, TemplateError) and PLACEHOLDER not in str(error):
                raise SpecError(f"The argument {value[:80]!r} cannot be rendered: {error}") from None


def explained(error: SpecError, remedy: str) -> SpecError:
    if PLACEHOLDER not in (text := str(error).replace(_AtRunTime.__name__, PLACEHOLDER)):
        return error
    return SpecError(f"{text}\n{PLACEHOLDER} stands for what only a run knows. {remedy}")


def as_yaml(objects: Iterable[dict[str, Any]]) -> str:
    return str(yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


def at_run_time() -> Any:
    return _AtRunTime(f"{PLACEHOLDER} cannot be computed with")


def placeholder_context() -> dict[str, Any]:
    """Only Airflow's own names get a placeholder, so that a misspelt one is still an error."""
    return dict.fromkeys(Context.__annotations__, at_run_time()) | as_of_now()


def as_of_now() -> dict[str, Any]:
    now = timezone.coerce_datetime(timezone.utcnow())
    return {
        **dict.fromkeys(("logical_date", "data_interval_start", "data_interval_end"), now),
        "ds": f"{now:%Y-%m-%d}",
        "ds_nodash": f"{now:%Y%m%d}",
        "ts": now.isoformat(),
        "macros": macros,
    }


def abridged(item: dict[str, Any]) -> dict[str, Any]:
    """Without our own scripts and what is packed or secret, which would bury the rest."""
    for section in ("data", "stringData"):
        for key in item.get(section, ()):
            if section == "data" or key not in ("setup.sh", "run.sh", "files", "mounts"):
                item[section][key] = "(not shown)"
    return item
