"""Which connections and namespaces the pages look at. Airflow cannot list a secrets backend's connections."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from airflow.sdk import conf
from airflow.sdk.exceptions import AirflowNotFoundException
from cachetools.func import ttl_cache

from airflow_provider_konduktor._airflow import api_server
from airflow_provider_konduktor._runtime.connection.settings import Settings, load_settings
from airflow_provider_konduktor.links import KONDUKTOR_KEY, LinkTarget

RECENT_TASKS, RECENT_DAYS = 2000, 30


@dataclass(frozen=True, order=True)
class Place:
    """No `conn_id` means the API server's own credentials, and no `namespace` the connection's."""

    conn_id: str
    namespace: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.conn_id or "(no connection)", self.namespace)))


def configured() -> list[Place] | None:
    """None if the setting leaves it to us."""
    names = [each.strip() for each in (conf.get("konduktor", "ui_connections", fallback="") or "").split(",")]
    places = [Place(*name.split("/", 1)) for name in names if name and name.lower() != "none"]
    return places if any(names) else None


@ttl_cache(maxsize=1, ttl=3)
def places() -> list[Place]:
    if (chosen := configured()) is not None:
        return chosen
    since = datetime.now(UTC) - timedelta(days=RECENT_DAYS)
    stored = api_server.connection_ids("konduktor")
    recent = api_server.recent_xcoms(KONDUKTOR_KEY, since, RECENT_TASKS)
    found = {Place(conn_id) for conn_id in (*stored, *_in_the_environment())}
    found |= {Place(each.conn_id, each.namespace) for each in map(_target, recent) if each}
    deleted = {
        conn_id for conn_id in {place.conn_id for place in found} - set(stored) if _is_deleted(conn_id)
    }
    return sorted(place for place in found if place.conn_id not in deleted)


def target_of(dag_id: str, run_id: str, task_id: str, map_index: int) -> LinkTarget | None:
    """What the task's present try follows, once it has said."""
    ids = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
    return _target(api_server.read_xcom(KONDUKTOR_KEY, **ids))


@ttl_cache(ttl=30)
def settings_of(conn_id: str) -> Settings:
    return load_settings(conn_id or None)


def _target(value: object) -> LinkTarget | None:
    # Some of Airflow's paths encode an XCom as JSON twice.
    return LinkTarget.in_link(value.strip('"')) if isinstance(value, str) else None


def _is_deleted(conn_id: str) -> bool:
    try:
        settings_of(conn_id)
    except Exception as error:  # The page tells of any other fault.
        return isinstance(error.__context__, AirflowNotFoundException)
    return False


def _in_the_environment() -> list[str]:
    def is_ours(text: str) -> bool:
        with suppress(ValueError, AttributeError):
            return bool(json.loads(text).get("conn_type") == "konduktor")
        return text.startswith("konduktor://")

    variables = (each for each in os.environ.items() if each[0].startswith("AIRFLOW_CONN_"))
    return [name.removeprefix("AIRFLOW_CONN_").lower() for name, text in variables if is_ours(text)]
