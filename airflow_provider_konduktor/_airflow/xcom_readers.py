"""Find the tasks that take a task's XComs as arguments.

Airflow keeps only the dependency between two tasks, and not the keys that led to it.
"""

from collections.abc import Iterator
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator


def xcom_readers(task: Any) -> Iterator[tuple[str, str]]:
    """Yield the id of each task that has an XCom of `task` in its arguments, with the XCom's key."""
    for reader in (task.dag.get_task(task_id) for task_id in task.downstream_task_ids):
        if isinstance(reader, MappedOperator):
            arguments: list[Any] = [reader.partial_kwargs, reader._get_specified_expand_input().value]
        else:
            arguments = [getattr(reader, name, None) for name in reader.template_fields]
        for source, key in XComArg.iter_xcom_references(arguments):
            if source.task_id == task.task_id:
                yield reader.task_id, key
