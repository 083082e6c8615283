"""Start a DAG when a JobSet ends.

DAG files create this trigger, so whatever it needs only at run time is imported when it runs.
"""

from collections.abc import AsyncGenerator, Collection
from typing import Any

from airflow.triggers.base import TriggerEvent

from airflow_provider_konduktor._airflow.assets import AcknowledgedTrigger
from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID

STATES = ("Completed", "Failed", "Deleted")


class JobSetFinishedTrigger(AcknowledgedTrigger):
    """Fire an event for each matching JobSet that ends, whoever created it.

    Use it in an `AssetWatcher`. It changes nothing in the cluster, and ignores JobSets that had ended before
    it first ran. See docs/guides/writing-dags.md.

    Args:
        name: A glob pattern for the JobSet's name, such as "ingest-*".
        namespace: The namespace to watch. Defaults to the connection's.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        label_selector: A label selector in kubectl's syntax, such as "team=vision,stage in (a,b)".
        states: The final states to fire for, out of "Completed", "Failed" and "Deleted". The last means that
            the JobSet was deleted before it completed or failed.
    """

    def __init__(
        self,
        name: str = "*",
        namespace: str | None = None,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        *,
        label_selector: str = "",
        states: Collection[str] = ("Completed", "Failed"),
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if not (isinstance(name, str) and name):
            raise ValueError(f'name must be a pattern, such as "ingest-*", not {name!r}.')
        if not isinstance(label_selector, str):
            raise ValueError(f'label_selector must be text, such as "team=vision", not {label_selector!r}.')
        if not states or not set(states) <= set(STATES):
            raise ValueError(f"states must be a list of some of {', '.join(STATES)}, not {states!r}.")
        self.name = name
        self.namespace = namespace
        self.konduktor_conn_id = konduktor_conn_id
        self.label_selector = label_selector
        self.states = sorted(set(states))

    def serialize(self) -> tuple[str, dict[str, Any]]:
        # Airflow's database holds this path, so it must not change.
        return "airflow_provider_konduktor.triggers.finished.JobSetFinishedTrigger", self._arguments()

    def batches(self) -> AsyncGenerator[list[TriggerEvent], None]:
        from airflow_provider_konduktor._runtime.triggerer.finished_stream import FinishedJobsOptions, batches

        return batches(FinishedJobsOptions(**self._arguments()), self.asset_state_stores(), self.log)

    def _arguments(self) -> dict[str, Any]:
        names = ("name", "namespace", "konduktor_conn_id", "label_selector", "states")
        return {name: getattr(self, name) for name in names}
