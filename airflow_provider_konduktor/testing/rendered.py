"""Render what the tasks of a DAG would create, for a test to inspect."""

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
    """The objects that a task would create, as `render()` returns them, and the warnings about them."""

    objects: list[dict[str, Any]] = field(repr=False)
    warnings: list[str]

    @property
    def pod(self) -> dict[str, Any]:
        """Return the pod spec, or the first one if a manifest has several."""
        return conventions.pod_specs(self.objects[-1])[0]

    @property
    def image(self) -> str:
        return str(self.pod["containers"][0]["image"])

    @property
    def envs(self) -> dict[str, str]:
        """Return the environment variables that have plain values, as the pod would see them."""
        entries = self.pod["containers"][0].get("env", ())
        return {env["name"]: env["value"].replace("$$", "$") for env in entries if "value" in env}

    @property
    def num_nodes(self) -> int:
        """Return how many pods of a job run at once, or a server's initial number of replicas."""
        return sum(count for count, _ in self._pods)

    @property
    def gpus(self) -> int:
        """Return the total number of GPUs of the pods that `num_nodes` counts."""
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
    """Validate and render every launch, server and @task.konduktor of a DAG, as `dry_run` does for one.

    Args:
        dag: The DAG.
        context: Values for Jinja, such as `{"params": {"nodes": 4}}`. Other params keep their defaults.
        xcoms: Other tasks' XComs, by task id for a return value, or else by a task id and an XCom key.

    Returns:
        What each task renders, by task id. A mapped task has the keys `train[0]`, `train[1]` and so on.

    Raises:
        SpecError: If any task is not valid. The message lists the problems of all tasks.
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
                variables = {"task": operator, **(context or {})}
                built, _ = preview_objects(operator.spec_options(), variables, resolve, REMEDY)
                found[label] = Rendered(built.objects, built.warnings)
        except SpecError as error:
            problems.append(f"{dag.dag_id}.{label}: {error}")
        except (TypeError, ValueError) as error:  # A mapped task's arguments are checked only as it expands.
            problems.append(f"{dag.dag_id}.{label}: {error} {REMEDY}")
    if problems:
        raise SpecError("\n".join(problems))
    return found
