"""Notice an xcom_pull in a template, which makes no dependency as an XComArg does."""

from typing import Any

from airflow.sdk import DAG


class Pulls:
    """Call it with the arguments of each pull. Its warnings name the tasks that may not have run yet."""

    def __init__(self) -> None:
        self._pulled: set[tuple[str | None, str]] = set()

    def __call__(self, task_ids: Any = None, dag_id: str | None = None, *_: Any, **others: Any) -> None:
        # An earlier run's value needs no dependency.
        if not (others.get("run_id") or others.get("include_prior_dates")):
            named = task_ids if isinstance(task_ids, list | tuple | set) else [task_ids]
            self._pulled.update((dag_id, each) for each in named if isinstance(each, str))

    def warnings(self, dag: DAG | None, own: str) -> list[str]:
        if dag is None or not self._pulled:
            return []
        upstream = dag.task_dict[own].get_flat_relative_ids(upstream=True)
        pulled = {task_id for dag_id, task_id in self._pulled if dag_id in (None, dag.dag_id)}
        return [
            f"A template pulls an XCom from {each}, which is not upstream of {own} and so may not have run. "
            f"Add {each} >> {own}, or pass its output through envs=."
            if each in dag.task_dict
            else f"A template pulls an XCom from {each}, and the DAG has no task with that id."
            for each in sorted(pulled - upstream - {own})
        ]
