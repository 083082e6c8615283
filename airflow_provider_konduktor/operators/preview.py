"""A dry run: the objects that an operator would create, as YAML."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import yaml
from airflow.sdk import Context, timezone
from airflow.sdk.definitions.param import ParamsDict
from airflow.sdk.execution_time import macros
from jinja2 import ChainableUndefined

from airflow_provider_konduktor.exceptions import ClusterError, SpecError
from airflow_provider_konduktor.hooks.connection import Settings, load_settings
from airflow_provider_konduktor.jobs.plan import PREVIEW_TOKEN
from airflow_provider_konduktor.manifests.supplies import PLACEHOLDER
from airflow_provider_konduktor.operators.planning import load, templates_of
from airflow_provider_konduktor.serving.plan import plan_for
from airflow_provider_konduktor.templating import Renderer

if TYPE_CHECKING:
    from airflow_provider_konduktor.operators.base import SpecOperator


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


def preview(operator: SpecOperator, given: Mapping[str, Any]) -> str:
    notes = []
    try:
        settings = load_settings(operator.konduktor_conn_id)
    except ClusterError as error:
        settings = Settings()
        notes.append(f"Shown without the connection's defaults. {error}")
    context = _stand_in_context(operator) | dict(given)
    templates = templates_of(operator, context)
    renderer = Renderer(templates, context, resolve=lambda _: PLACEHOLDER)
    try:
        arguments = {"spec": renderer.spec(operator.spec)}
        for name in ("envs", "overrides"):
            arguments[name] = renderer.argument(getattr(operator, name), name)
            if arguments[name] == PLACEHOLDER:
                arguments[name] = None
                notes.append(f"Shown without {name}, which only a run knows.")
        plan = plan_for(load(operator, arguments, templates, settings.defaults), settings.site())
    except SpecError as error:
        if PLACEHOLDER not in (text := str(error).replace(_AtRunTime.__name__, PLACEHOLDER)):
            raise
        raise SpecError(
            f"{text}\n{PLACEHOLDER} stands for what only a run knows. Pass it to dry_run."
        ) from None
    namespace = renderer.argument(operator.namespace, "namespace") or plan.namespace or settings.namespace
    draft = plan.draft(plan.identity(PREVIEW_TOKEN, namespace or "default"))
    objects = [_abridged(item) for item in draft.objects]
    notes += [*operator._pulls.warnings(operator), *draft.warnings, *draft.notes]
    comments = "".join(f"# {line}\n" for note in notes for line in note.splitlines())
    return comments + str(yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


def _stand_in_context(operator: SpecOperator) -> dict[str, Any]:
    dag, now = operator.get_dag(), timezone.coerce_datetime(timezone.utcnow())
    params = ParamsDict(dag.params if dag else {}).dump() | ParamsDict(operator.params).dump()
    return {
        # Only Airflow's own names get a placeholder, so that a misspelt one is still an error.
        **dict.fromkeys(Context.__annotations__, _AtRunTime(f"{PLACEHOLDER} cannot be computed with")),
        **dict.fromkeys(("logical_date", "data_interval_start", "data_interval_end"), now),
        "ds": f"{now:%Y-%m-%d}",
        "ds_nodash": f"{now:%Y%m%d}",
        "ts": now.isoformat(),
        "params": params,
        "task": operator,
        "dag": dag,
        "macros": macros,
    }


def _abridged(item: dict[str, Any]) -> dict[str, Any]:
    """Without our own scripts and what is packed or secret, which would bury the rest."""
    for section in ("data", "stringData"):
        for key in item.get(section, ()):
            if section == "data" or key not in ("setup.sh", "run.sh", "files", "mounts"):
                item[section][key] = "(not shown)"
    return item
