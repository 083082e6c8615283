"""Render the objects that an operator would create, with placeholders for what only a run knows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import yaml
from airflow.sdk import DAG, Context, ParamsDict, macros, timezone  # type: ignore[attr-defined]
from jinja2 import ChainableUndefined, TemplateError

from airflow_provider_konduktor._core.manifests.inputs import PLACEHOLDER
from airflow_provider_konduktor._core.manifests.objects import RenderedObjects
from airflow_provider_konduktor._core.plan.server import plan_for
from airflow_provider_konduktor._runtime.connection.settings import Settings, load_settings
from airflow_provider_konduktor._runtime.prepare.options import SpecOptions
from airflow_provider_konduktor._runtime.prepare.plan import load, templates_of
from airflow_provider_konduktor._runtime.prepare.renderer import Renderer
from airflow_provider_konduktor.exceptions import ClusterError, SpecError


class _Placeholder(ChainableUndefined):
    """A Jinja value that only a run knows, which renders as a placeholder however it is used."""

    def __str__(self) -> str:
        return PLACEHOLDER

    def __call__(self, *_: object, **__: object) -> _Placeholder:  # type: ignore[override]
        return self

    def get(self, _key: object, default: object = None) -> object:
        return self if default is None else default

    def xcom_pull(self, *_: object, **__: object) -> _Placeholder:
        """Return a placeholder, as a method of this name so that the pull is still recorded."""
        return self

    def __getattr__(self, name: str) -> _Placeholder:
        # Jinja checks these attributes of a callable before it calls it.
        if name in ("jinja_pass_arg", "unsafe_callable", "alters_data"):
            raise AttributeError(name)
        return super().__getattr__(name)  # type: ignore[return-value]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str(text)))


def preview(options: SpecOptions, variables: Mapping[str, Any]) -> str:
    rendered, notes = preview_objects(options, variables)
    comments = "".join(f"# {line}\n" for note in notes for line in note.splitlines())
    return comments + as_yaml(map(abridge, rendered.objects))


def settings_or_default(conn_id: str | None) -> tuple[Settings, list[str]]:
    """Return the connection's settings, or the defaults and a note if the connection cannot be read."""
    try:
        return load_settings(conn_id), []
    except ClusterError as error:
        return Settings(), [f"Shown without the connection's defaults. {error}"]


def preview_objects(
    options: SpecOptions,
    variables: Mapping[str, Any],
    resolve: Callable[[Any], Any] = lambda _: PLACEHOLDER,
    advice: str = "Pass it to dry_run.",
) -> tuple[RenderedObjects, list[str]]:
    """Return the objects that a task would create, and all notes and warnings about them.

    `resolve` returns the value of an XComArg. `advice` tells the user how to supply a value that only a run
    knows.
    """
    settings, notes = settings_or_default(options.konduktor_conn_id)
    dag = options.dag
    params = ParamsDict(dag.params if dag else {}).dump() | ParamsDict(options.params).dump()
    context = placeholder_context() | {"dag": dag} | dict(variables)
    context["params"] = params | dict(variables.get("params", {}))
    renderer = Renderer(templates_of(options, context), context, resolve)
    try:
        arguments = {"spec": renderer.spec(options.spec)}
        for name in ("envs", "overrides"):
            arguments[name] = renderer.argument(getattr(options, name), name)
            if arguments[name] == PLACEHOLDER:
                arguments[name] = None
                notes.append(f"Shown without {name}, which only a run knows.")
        _check_templates(options.function_arguments, options, context)
        loaded = load(replace(options, **arguments), context, settings.defaults)
        plan = plan_for(loaded, settings.installation())
    except SpecError as error:
        raise SpecError("\n".join([str(explain_placeholder(error, advice)), *notes])) from None
    namespace = renderer.argument(options.namespace, "namespace") or plan.namespace or settings.namespace
    rendered = plan.preview(namespace or "default")
    rendered.warnings[:0] = options.pulls.warnings(options.dag, options.task_id)
    return rendered, [*notes, *rendered.warnings, *rendered.notes]


def _check_templates(value: Any, options: SpecOptions, context: Mapping[str, Any]) -> None:
    """Check the templates in a decorated function's arguments, which Airflow itself renders in a run."""
    if isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_templates(item, options, context)
    elif isinstance(value, str) and "{" in value:
        try:
            (options.dag or DAG("unassigned")).get_template_env().from_string(value).render(context)
        except Exception as error:
            if isinstance(error, TemplateError) and PLACEHOLDER not in str(error):
                raise SpecError(f"The argument {value[:80]!r} cannot be rendered: {error}") from None


def explain_placeholder(error: SpecError, advice: str) -> SpecError:
    """Return the error, with an explanation added if its message mentions the placeholder."""
    text = str(error).replace(_Placeholder.__name__, PLACEHOLDER)
    if PLACEHOLDER not in text:
        return error
    return SpecError(f"{text}\n{PLACEHOLDER} stands for what only a run knows. {advice}")


def as_yaml(objects: Iterable[dict[str, Any]]) -> str:
    return str(yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


def placeholder() -> Any:
    return _Placeholder(f"{PLACEHOLDER} cannot be computed with")


def placeholder_context() -> dict[str, Any]:
    """Return a Jinja context with a placeholder for each of Airflow's own names.

    Other names get none, so that a misspelt name is still an error.
    """
    return dict.fromkeys(Context.__annotations__, placeholder()) | current_dates()


def current_dates() -> dict[str, Any]:
    """Return the dates and macros that the context of a run would have if it started at this moment."""
    now = timezone.coerce_datetime(timezone.utcnow())
    return {
        **dict.fromkeys(("logical_date", "data_interval_start", "data_interval_end"), now),
        "ds": f"{now:%Y-%m-%d}",
        "ds_nodash": f"{now:%Y%m%d}",
        "ts": now.isoformat(),
        "macros": macros,
    }


def abridge(item: dict[str, Any]) -> dict[str, Any]:
    """Hide our own scripts and any packed or secret data in an object, which would bury the rest."""
    for section in ("data", "stringData") if item["kind"] == "Secret" else ():
        for key in item.get(section, ()):
            if section == "data" or key not in ("setup.sh", "run.sh", "files", "mounts"):
                item[section][key] = "(not shown)"
    return item
