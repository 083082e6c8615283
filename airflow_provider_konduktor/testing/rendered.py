"""What the tasks of a DAG would create."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow.sdk import DAG

from airflow_provider_konduktor._airflow.mapping import instances, xcom_source
from airflow_provider_konduktor._core.jobs.status.ranks import groups_of
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.inputs import PLACEHOLDER
from airflow_provider_konduktor._runtime.prepare.dry_run import preview_objects
from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.operators.base import SpecOperator

REMEDY = "Give render_dag such a value in context or xcoms."


@dataclass(frozen=True)
class Rendered:
    """What a task would create. `objects` are as `render()` gives them."""

    objects: list[dict[str, Any]] = field(repr=False)
    warnings: list[str]

    @property
    def pod(self) -> dict[str, Any]:
        """The spec of its pods. For a manifest with several kinds of them, the first."""
        return conventions.pod_specs(self.objects[-1])[0]

    @property
    def image(self) -> str:
        return str(self.pod["containers"][0]["image"])

    @property
    def envs(self) -> dict[str, str]:
        """The variables that are plain text, as the pod would see them."""
        entries = self.pod["containers"][0].get("env", ())
        return {each["name"]: each["value"].replace("$$", "$") for each in entries if "value" in each}

    @property
    def num_nodes(self) -> int:
        """The pods of a job that run at once, or a server's first count of replicas."""
        return sum(count for count, _ in self._pods)

    @property
    def gpus(self) -> int:
        """Of all those pods together."""
        return sum(count * conventions.gpus_of(spec) for count, spec in self._pods)

    @property
    def _pods(self) -> list[tuple[int, dict[str, Any]]]:
        if (item := self.objects[-1])["kind"] == "JobSet":
            return [(group.pods_at_once, group.pod_spec) for group in groups_of(item).values()]
        return [(item["spec"].get("replicas", 1), self.pod)]


def render_dag(
    dag: DAG,
    context: Mapping[str, Any] | None = None,
    xcoms: Mapping[str | tuple[str, str], Any] | None = None,
) -> dict[str, Rendered]:
    """Check every launch, server and @task.konduktor of a DAG, as `dry_run` does for one.

    Args:
        dag: The DAG.
        context: Names for Jinja, such as `{"params": {"nodes": 4}}`. Other params keep their defaults.
        xcoms: What other tasks hand on: by task id what one returns, or by task id and key.

    Returns:
        By task id. Each instance of a mapped task is there as `train[0]`, `train[1]` and so on.

    Raises:
        SpecError: With the problems of all its tasks.
    """

    def resolve(reference: Any) -> Any:
        if not (source := xcom_source(reference)):
            return PLACEHOLDER
        task_id, key = source
        return (xcoms or {}).get(task_id if key == "return_value" else (task_id, key), PLACEHOLDER)

    found, problems = {}, []
    for task in dag.tasks:
        label = task.task_id
        try:
            for label, operator in instances(task, SpecOperator, resolve):
                draft, _ = preview_objects(
                    operator.spec_options(), {"task": operator, **(context or {})}, resolve, REMEDY
                )
                found[label] = Rendered(draft.objects, draft.warnings)
        except (SpecError, TypeError, ValueError) as error:  # A mapped task's arguments are checked only now.
            problems.append(
                f"{dag.dag_id}.{label}: {error}" + f" {REMEDY}" * (not isinstance(error, SpecError))
            )
    if problems:
        raise SpecError("\n".join(problems))
    return found
