"""Find the connections and namespaces that the pages show.

Airflow cannot list the connections in a secrets backend, so the links of recent tasks are searched too.
"""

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
class Target:
    """A connection and a namespace that the pages read.

    An empty `conn_id` means the API server's own credentials, and an empty `namespace` means the
    connection's.
    """

    conn_id: str
    namespace: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.conn_id or "(no connection)", self.namespace)))


def configured() -> list[Target] | None:
    """Return the targets in `[konduktor] ui_connections`, or None if that is not set."""
    names = [name.strip() for name in (conf.get("konduktor", "ui_connections", fallback="") or "").split(",")]
    targets = [Target(*name.split("/", 1)) for name in names if name and name.lower() != "none"]
    return targets if any(names) else None


@ttl_cache(maxsize=1, ttl=3)
def targets() -> list[Target]:
    """Return the configured targets, or else every Konduktor connection and wherever tasks ran lately."""
    if (chosen := configured()) is not None:
        return chosen
    since = datetime.now(UTC) - timedelta(days=RECENT_DAYS)
    stored = api_server.connection_ids("konduktor")
    recent = api_server.recent_xcoms(KONDUKTOR_KEY, since, RECENT_TASKS)
    found = {Target(conn_id) for conn_id in (*stored, *_environment_conn_ids())}
    found |= {Target(link.conn_id, link.namespace) for link in map(_parse_link, recent) if link}
    unlisted = {target.conn_id for target in found} - set(stored)
    deleted = set(filter(_is_deleted, unlisted))
    return sorted(target for target in found if target.conn_id not in deleted)


def link_target_of(dag_id: str, run_id: str, task_id: str, map_index: int) -> LinkTarget | None:
    """Return what the task's current try follows, or None if it has published no link yet."""
    ids = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
    return _parse_link(api_server.read_xcom(KONDUKTOR_KEY, **ids))


@ttl_cache(ttl=30)
def settings_of(conn_id: str) -> Settings:
    return load_settings(conn_id or None)


def _parse_link(value: object) -> LinkTarget | None:
    # Some of Airflow's paths encode an XCom as JSON twice.
    return LinkTarget.in_link(value.strip('"')) if isinstance(value, str) else None


def _is_deleted(conn_id: str) -> bool:
    try:
        settings_of(conn_id)
    except Exception as error:  # The page reports any other error.
        return isinstance(error.__context__, AirflowNotFoundException)
    return False


def _environment_conn_ids() -> list[str]:
    def is_ours(text: str) -> bool:
        with suppress(ValueError, AttributeError):
            return bool(json.loads(text).get("conn_type") == "konduktor")
        return text.startswith("konduktor://")

    variables = {name: text for name, text in os.environ.items() if name.startswith("AIRFLOW_CONN_")}
    return [name.removeprefix("AIRFLOW_CONN_").lower() for name, text in variables.items() if is_ours(text)]
