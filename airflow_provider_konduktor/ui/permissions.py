"""What the person who asks may see, as Airflow's auth manager says."""

from functools import cache
from typing import Annotated

from fastapi import Depends

from airflow_provider_konduktor._airflow.api_server import AirflowUser
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, PREFIX, label_value
from airflow_provider_konduktor._runtime.connection.settings import installation_id
from airflow_provider_konduktor.ui.targets import Place


class Rights:
    """For one request. FastAPI makes it, and refuses a request with no login."""

    def __init__(self, user: Annotated[AirflowUser, Depends()]) -> None:
        self.user = user
        self._installation = label_value(name) if (name := installation_id()) else None
        self.on_dag = cache(user.may_read_tasks)
        self.on_connection = cache(user.may_edit_connection)

    def origin(self, item: Object) -> dict[str, str]:
        """The ids of its task, such as dag-id. Empty if it has none, or is another Airflow's."""
        metadata = item["metadata"]
        notes = metadata.get("annotations", {})
        if (
            PREFIX + "dag-id" not in notes
            or metadata.get("labels", {}).get(INSTALLATION_LABEL) != self._installation
        ):
            return {}
        return {
            key: notes[PREFIX + key]
            for key in ("dag-id", "run-id", "task-id", "map-index")
            if PREFIX + key in notes
        }

    def on(self, item: Object, place: Place, logs: bool = False) -> bool:
        """What belongs to no DAG is for those who may edit the connection: they could read it anyway."""
        dag_id = self.origin(item).get("dag-id")
        return self.on_dag(dag_id, logs) if dag_id else self.on_connection(place.conn_id)
