"""The log store that a connection names."""

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.logstore.endpoint import LOKI, StoreEndpoint
from airflow_provider_konduktor._core.logstore.loki import Loki
from airflow_provider_konduktor._core.logstore.store import LogStore
from airflow_provider_konduktor._core.logstore.victoria import VictoriaLogs


def store_at(place: StoreEndpoint, client: Client) -> LogStore:
    return Loki(place, client) if place.kind == LOKI else VictoriaLogs(place, client)
