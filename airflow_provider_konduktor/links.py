"""Add the Konduktor and Grafana buttons to a task in Airflow's UI.

The Konduktor link names the task's JobSet or Deployment in its query string. Our pages read the link back
from its XCom to find that object.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from airflow.sdk import BaseOperatorLink, BaseXCom, conf

TAB_ROUTE = "konduktor-job"
KONDUKTOR_KEY, GRAFANA_KEY = "_link_konduktor", "_link_konduktor_grafana"


@dataclass(frozen=True)
class LinkTarget:
    """The JobSet or the Deployment that a task follows.

    An empty `conn_id` means that the task has no connection.
    """

    kind: str
    name: str
    namespace: str
    conn_id: str = ""

    @classmethod
    def in_link(cls, link: object) -> LinkTarget | None:
        """Return the target that a Konduktor link names, or None if `link` is not such a link."""
        try:
            query = dict(parse_qsl(urlsplit(str(link)).query))
            return cls(query["kind"], query["name"], query["namespace"], query.get("conn_id", ""))
        except (KeyError, ValueError):
            return None


def task_path(dag_id: str, run_id: str, task_id: str, map_index: int | str | None) -> str:
    """Return the path of a task instance's page, relative to Airflow's base URL."""
    dag, run, task = (quote(part, safe="") for part in (dag_id, run_id, task_id))
    mapped = "" if map_index in (None, -1) else f"/mapped/{quote(str(map_index), safe='')}"
    return f"/dags/{dag}/runs/{run}/tasks/{task}{mapped}"


def base_path() -> str:
    return urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")


def _ids(ti: Any) -> dict[str, Any]:
    return {key: getattr(ti, key) for key in ("dag_id", "task_id", "run_id", "map_index")}


class _Link(BaseOperatorLink):
    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        """Return the link's URL.

        Airflow calls this whenever a worker exits. A worker that resumed after a deferral may not have built
        the links, so it reads the XCom that the first worker stored.
        """
        if operator.link_urls:
            return str(operator.link_urls[self.xcom_key])
        return str(BaseXCom.get_one(key=self.xcom_key, **_ids(ti_key)) or "")


class KonduktorLink(_Link):
    name = "Konduktor"
    xcom_key = KONDUKTOR_KEY


class GrafanaLink(_Link):
    name = "Grafana"
    xcom_key = GRAFANA_KEY


def publish_links(ti: Any, target: LinkTarget, grafana_url: str | None) -> dict[str, str]:
    """Store the task's links as XComs, and return them by key.

    Airflow itself would store them only when the worker exits, so a running task would have no buttons.
    """
    page = base_path() + task_path(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
    grafana = (grafana_url or "").replace("{name}", quote(target.name))
    grafana = grafana.replace("{namespace}", quote(target.namespace))
    links = {KONDUKTOR_KEY: f"{page}/plugin/{TAB_ROUTE}?{urlencode(asdict(target))}", GRAFANA_KEY: grafana}
    for key, url in links.items():
        if url:
            # BaseXCom bypasses a custom XCom backend, as Airflow does for a link.
            with suppress(Exception):
                BaseXCom.set(key, url, **_ids(ti))
    return links
