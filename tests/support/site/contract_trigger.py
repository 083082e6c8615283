"""Provides the trigger of the DAG `contracts`, because a triggerer does not import from the DAGs folder."""

import asyncio

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_konduktor._airflow import supervisor, task_state
from airflow_provider_konduktor._airflow.trigger_xcom import TriggerXCom
from airflow_provider_konduktor._core.timings import timings


class Probe(BaseTrigger):
    def serialize(self):
        return "contract_trigger.Probe", {}

    async def run(self):
        ti = self.task_instance
        await TriggerXCom(ti, "from trigger").set("written")
        states = await task_state.read_states_in_trigger(
            dag_id=ti.dag_id, run_ids=[ti.run_id], task_ids=["expand"]
        )
        facts = {
            "to trigger": await TriggerXCom(ti, "to trigger").get(),
            "no xcom": await TriggerXCom(ti, "no such key").get(),
            "own state": await task_state.read_state_in_trigger(ti),
            "mapped keys": list(states[ti.run_id]),
            "measures backlog": supervisor.unread_log_bytes() is not None,
        }
        await asyncio.sleep(timings.min_deferral)
        yield TriggerEvent(facts)
