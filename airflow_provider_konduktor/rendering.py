"""Turn a spec into Kubernetes objects, with no cluster."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_provider_konduktor.jobs.plan import PREVIEW_TOKEN, Plan
from airflow_provider_konduktor.manifests.job import Site
from airflow_provider_konduktor.spec.load import load_task
from airflow_provider_konduktor.spec.source import Spec
from airflow_provider_konduktor.spec.templates import Templates
from airflow_provider_konduktor.templating import Renderer, unwrap_spec


def render(
    spec: Spec,
    *,
    envs: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """The objects that a launch would create in the namespace `default`, with the JobSet last.

    Args:
        spec: A path (absolute, or relative to the current folder), YAML text, or a dict.
        envs: Added to the file's `envs`.
        overrides: Merged over the file.
        context: The names that Jinja expressions may use, such as `{"params": {"nodes": 2}}`.

    Raises:
        SpecError: With the file and line of each problem.
    """
    plan = plan_of(spec, envs, overrides, context, Site(), image=None)
    return plan.objects(plan.identity(PREVIEW_TOKEN, "default"))


def plan_of(
    spec: Spec,
    envs: Mapping[str, Any] | None,
    overrides: Mapping[str, Any] | None,
    context: Mapping[str, Any] | None,
    site: Site,
    image: str | None,
) -> Plan:
    """The plan for a spec that no operator holds."""
    templates = Templates(context or {})
    renderer = Renderer(templates, context or {})
    spec, templated = unwrap_spec(renderer.spec(spec))
    loaded = load_task(
        spec,
        folder=Path.cwd(),
        templates=templates if templated else None,
        envs=renderer.value(envs, "envs"),
        overrides=renderer.value(overrides, "overrides"),
        default_image=image,
    )
    return Plan(loaded, site)
