"""What the person who asks may see, as Airflow's auth manager says."""

from functools import cache

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import (
    AccessView,
    ConnectionDetails,
    DagAccessEntity,
    DagDetails,
)
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models import Connection, DagModel

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, PREFIX, label_value
from airflow_provider_konduktor._runtime.connection.settings import installation_id
from airflow_provider_konduktor.ui.targets import Place


class Rights:
    """For one request. FastAPI makes it, and refuses a request with no login."""

    def __init__(self, user: GetUserDep) -> None:
        self._user = user
        self._manager = get_auth_manager()
        self._installation = label_value(name) if (name := installation_id()) else None
        self.on_dag = cache(self._on_dag)
        self.on_connection = cache(self._on_connection)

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

    def on(self, item: Object, place: Place, entity: DagAccessEntity = DagAccessEntity.TASK_INSTANCE) -> bool:
        """What belongs to no DAG is for those who may edit the connection: they could read it anyway."""
        dag_id = self.origin(item).get("dag-id")
        return self.on_dag(dag_id, entity) if dag_id else self.on_connection(place.conn_id)

    def on_some_dag(self) -> bool:
        return self._manager.is_authorized_dag(method="GET", user=self._user)

    def on_gpus(self) -> bool:
        return self._manager.is_authorized_view(access_view=AccessView.CLUSTER_ACTIVITY, user=self._user)

    def _on_dag(self, dag_id: str, entity: DagAccessEntity) -> bool:
        details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
        return self._manager.is_authorized_dag(
            method="GET", access_entity=entity, details=details, user=self._user
        )

    def _on_connection(self, conn_id: str) -> bool:
        details = ConnectionDetails(conn_id or None, Connection.get_team_name(conn_id))
        return self._manager.is_authorized_connection(method="PUT", details=details, user=self._user)
