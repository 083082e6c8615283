"""A chain of tasks from a file of several documents."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import TaskGroup, chain, literal

from airflow_provider_konduktor._airflow.templating import LiteralValue
from airflow_provider_konduktor._core.spec.documents import split_steps
from airflow_provider_konduktor._core.spec.source import is_yaml_text, read_text
from airflow_provider_konduktor._core.spec.templates import count_tags
from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator

if TYPE_CHECKING:
    from airflow.sdk import DAG


def konduktor_pipeline(
    group_id: str, spec: str | os.PathLike[str] | LiteralValue, *, dag: DAG | None = None, **arguments: Any
) -> TaskGroup:
    """A task group with one `KonduktorLaunchOperator` for each document, each after the one before.

    The file is read as the DAG is parsed, to learn its tasks. Each document is rendered and checked by
    itself, when its own task runs.

    Args:
        group_id: The group's id. A task's id within it is the document's `name`, or else `task_1` and so on.
        spec: A path (absolute, or relative to the DAG file) or YAML text, which may be in `literal()`.
        dag: By default the DAG whose `with` block this is in.
        **arguments: For every operator, such as `envs` or `retries`.

    Raises:
        SpecError: If the file cannot be read, or holds no task.
    """
    if not arguments.get("wait_for_completion", True):
        raise ValueError("A pipeline's tasks must wait for their jobs, or all would run at once.")
    source, templated = (spec.value, False) if isinstance(spec, LiteralValue) else (spec, True)
    if not isinstance(source, str | os.PathLike) or (
        templated and not is_yaml_text(source) and count_tags(os.fspath(source))
    ):
        raise SpecError("A pipeline is read as its DAG is parsed, so spec must be a plain path or YAML text.")
    within: dict[str, Any] = {"dag": dag} if dag else {}
    with TaskGroup(group_id, **within) as group:
        tasks: dict[str, KonduktorLaunchOperator] = {}
        for number, (name, document) in enumerate(split_steps(read_text(source, Path(group.dag.folder))), 1):
            task_id = re.sub(r"[^\w-]+", "_", name or f"task_{number}")[:100]
            while task_id in tasks:
                task_id += f"_{number}"
            own = document if templated else literal(document)
            tasks[task_id] = KonduktorLaunchOperator(task_id=task_id, spec=own, dag=group.dag, **arguments)
        chain(*tasks.values())
    return group
