"""Provides a fake of the supervisor, the process that answers a task's or a trigger's requests to Airflow."""

import asyncio
from types import SimpleNamespace

from airflow.sdk.execution_time import comms, task_runner


def task_instance(try_id="try", map_index=-1):
    return SimpleNamespace(
        id=try_id, dag_id="dag", run_id="run", task_id="task", map_index=map_index, try_number=1
    )


class FakeSupervisor:
    """Keeps XComs by key and map index, and raises an error on any request for which `fails` is true."""

    state = "scheduled"

    def __init__(self, monkeypatch):
        self.xcoms = {}
        self.asked = asyncio.Event()
        self.fails = lambda message: False
        monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", self, raising=False)

    def send(self, message):
        if self.fails(message):
            raise OSError("no answer")
        if isinstance(message, comms.GetTaskStates):
            return comms.TaskStatesResult(task_states={"run": {"task": self.state}})
        if isinstance(message, comms.GetXCom):
            return comms.XComResult(key=message.key, value=self.xcoms.get((message.key, message.map_index)))
        if isinstance(message, comms.SetXCom | comms.DeleteXCom):
            self.xcoms[message.key, message.map_index] = getattr(message, "value", None)
        return None

    async def asend(self, message):
        self.asked.set()
        await asyncio.sleep(0)
        return self.send(message)
