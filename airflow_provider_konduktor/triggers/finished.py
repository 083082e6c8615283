"""Start a DAG when a JobSet ends.

A DAG file holds this trigger, so all that it needs to run is imported when it runs.
"""

from collections.abc import AsyncGenerator, Collection
from typing import Any

from airflow.triggers.base import TriggerEvent

from airflow_provider_konduktor._airflow.assets import AcknowledgedTrigger
from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID

STATES = ("Completed", "Failed", "Deleted")


class JobSetFinishedTrigger(AcknowledgedTrigger):
    """For an `AssetWatcher`: fires for each matching JobSet that ends, ours or not. See docs/assets.md.

    It changes nothing in the cluster. JobSets that had ended before it first ran are passed over.

    Args:
        name: A pattern for the JobSet's name, such as "ingest-*".
        namespace: By default the connection's.
        konduktor_conn_id: As for `KonduktorHook`.
        label_selector: As for kubectl, such as "team=vision,stage in (a,b)".
        states: Which endings count. "Deleted" is a JobSet that was deleted before it ended by itself.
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
