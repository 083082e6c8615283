"""Warn about an `xcom_pull` in a template, which unlike an XComArg creates no dependency."""

from typing import Any

from airflow.sdk import DAG


class Pulls:
    """A recorder that is called with the arguments of each `xcom_pull` in a template."""

    def __init__(self) -> None:
        self._pulled: set[tuple[str | None, str]] = set()

    def __call__(self, task_ids: Any = None, dag_id: str | None = None, *_: Any, **kwargs: Any) -> None:
        # An earlier run's value needs no dependency.
        if not (kwargs.get("run_id") or kwargs.get("include_prior_dates")):
            named = task_ids if isinstance(task_ids, list | tuple | set) else [task_ids]
            self._pulled.update((dag_id, task_id) for task_id in named if isinstance(task_id, str))

    def warnings(self, dag: DAG | None, own_id: str) -> list[str]:
        """Return a warning for each task that was pulled from, but may not have run before `own_id`."""
        if dag is None or not self._pulled:
            return []
        upstream = dag.task_dict[own_id].get_flat_relative_ids(upstream=True)
        pulled = {task_id for dag_id, task_id in self._pulled if dag_id in (None, dag.dag_id)}
        return [_warning(dag, task_id, own_id) for task_id in sorted(pulled - upstream - {own_id})]


def _warning(dag: DAG, task_id: str, own_id: str) -> str:
    if task_id not in dag.task_dict:
        return f"A template pulls an XCom from {task_id}, and the DAG has no task with that id."
    return (
        f"A template pulls an XCom from {task_id}, which is not upstream of {own_id} "
        f"and so may not have run. Add {task_id} >> {own_id}, or pass its output through envs=."
    )
