"""Share a value between a task's worker and its trigger, which has no access to the task state store.

Airflow does not document that a trigger may write its task's XComs. `BaseXCom` bypasses a custom XCom
backend, so these small values always go to Airflow's database.
"""

from typing import Any

from airflow.sdk import BaseXCom

from airflow_provider_konduktor._airflow import supervisor


class TriggerXCom:
    """One XCom of the task instance `ti`, whose value is plain JSON."""

    def __init__(self, ti: Any, key: str) -> None:
        names = ("dag_id", "run_id", "task_id", "map_index")
        self._address: dict[str, Any] = {"key": key} | {name: getattr(ti, name) for name in names}

    def set_on_worker(self, value: Any) -> None:
        BaseXCom.set(value=value, **self._address)

    def delete_on_worker(self) -> None:
        BaseXCom.delete(**self._address)

    async def get(self) -> Any:
        with supervisor.open_request():
            return await BaseXCom.aget_one(**self._address)

    async def set(self, value: Any) -> None:
        with supervisor.open_request():
            await BaseXCom.aset(value=value, **self._address)
