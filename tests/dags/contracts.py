"""Defines tasks that report what `_airflow` reads in a real worker and a real triggerer."""

from datetime import timedelta

from airflow.sdk import DAG, Asset, BaseOperator, task
from contract_trigger import Probe

from airflow_provider_konduktor._airflow import assets, task_context, task_state
from airflow_provider_konduktor._airflow.templating import CustomRendering
from airflow_provider_konduktor._airflow.trigger_xcom import TriggerXCom


class Sources(CustomRendering):
    template_fields = custom_fields = ("first", "second")

    def __init__(self, first, second, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = first, second

    def _render_custom_fields(self, context, from_xcom):
        self.from_xcom = list(from_xcom)

    def execute(self, context):
        return self.from_xcom


class Facts(BaseOperator):
    def execute(self, context):
        TriggerXCom(context["ti"], "to trigger").set_on_worker({"list": [1, None]})
        self.defer(trigger=Probe(), method_name="report")

    def report(self, context, event):
        ti = context["ti"]
        store = assets.AssetStateStoreAccessor(name="contracts")
        store.set("key", {"a": 1})
        return event | {
            "from trigger": ti.xcom_pull(key="from trigger"),
            "bundle": str(task_context.bundle_path(context)),
            "variables": task_context.airflow_variables(context),
            "mapped": task_state.read_state(ti, ti.dag_id, ti.run_id, "expand", 0),
            "absent": task_state.read_state(ti, ti.dag_id, "no such run", "expand", 0),
            "asset state": store.get("key"),
            "asset events": [
                event.extra for event in assets.InletEventsAccessor("contracts").ascending(False).limit(1)
            ],
        }


with DAG("contracts"):

    @task(outlets=[Asset("contracts")])
    def values(outlet_events):
        outlet_events[Asset("contracts")].extra = {"from": "values"}
        return [{"first": "{{ a }}"}]

    made = values()
    [
        Sources.partial(task_id="expand", second="b").expand(first=made),
        Sources.partial(task_id="expand_kwargs", second="b").expand_kwargs(made),
    ] >> Facts(task_id="facts")

with DAG("contract_tries"):

    @task(retries=1, retry_delay=timedelta(0))
    def tries(ti, task_state_store):
        seen = [*(task_state_store.get("seen") or []), [ti.try_number, ti.max_tries, str(ti.id)]]
        task_state_store.set("seen", seen)
        if ti.try_number == 1:
            raise ValueError("The first try fails.")
        return seen

    tries()
