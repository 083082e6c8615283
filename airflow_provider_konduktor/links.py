"""A task's buttons in Airflow's UI. The first is also how the UI's pages learn where its job is."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from airflow.sdk import BaseOperatorLink
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.configuration import conf

if TYPE_CHECKING:
    from airflow.sdk import Context

TAB_ROUTE = "konduktor-job"
KONDUKTOR_KEY, GRAFANA_KEY = "_link_konduktor", "_link_konduktor_grafana"


@dataclass(frozen=True)
class LinkTarget:
    """The JobSet or the Deployment that a task follows. An empty `conn_id` stands for None."""

    kind: str
    name: str
    namespace: str
    conn_id: str = ""

    @classmethod
    def in_link(cls, link: object) -> LinkTarget | None:
        try:
            given = dict(parse_qsl(urlsplit(str(link)).query))
            return cls(given["kind"], given["name"], given["namespace"], given.get("conn_id", ""))
        except (KeyError, ValueError):
            return None


def task_path(dag_id: str, run_id: str, task_id: str, map_index: int | str | None) -> str:
    """Of a task instance's page, under Airflow's base URL."""
    dag, run, task = (quote(each, safe="") for each in (dag_id, run_id, task_id))
    mapped = "" if map_index in (None, -1) else f"/mapped/{quote(str(map_index), safe='')}"
    return f"/dags/{dag}/runs/{run}/tasks/{task}{mapped}"


def base_path() -> str:
    return urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")


def _ids(ti: Any) -> dict[str, Any]:
    return {key: getattr(ti, key) for key in ("dag_id", "task_id", "run_id", "map_index")}


class _Link(BaseOperatorLink):
    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        """Airflow asks as each worker exits. After a deferral, only the XCom still knows."""
        if operator._links:
            return str(operator._links[self.xcom_key])
        return str(BaseXCom.get_one(key=self.xcom_key, **_ids(ti_key)) or "")


class KonduktorLink(_Link):
    name = "Konduktor"
    xcom_key = KONDUKTOR_KEY


class GrafanaLink(_Link):
    name = "Grafana"
    xcom_key = GRAFANA_KEY


class Linked:
    """For an operator that follows something in a cluster."""

    operator_extra_links: Any = (KonduktorLink(), GrafanaLink())
    konduktor_conn_id: str | None
    _links: dict[str, str] | None = None

    def _link_to(self, context: Context, kind: str, name: str, namespace: str, grafana: str | None) -> None:
        """At once, since Airflow would show the links only when the worker has exited."""
        ti, target = context["ti"], LinkTarget(kind, name, namespace, self.konduktor_conn_id or "")
        page = base_path() + task_path(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
        links = {
            KONDUKTOR_KEY: f"{page}/plugin/{TAB_ROUTE}?{urlencode(asdict(target))}",
            GRAFANA_KEY: (grafana or "")
            .replace("{name}", quote(name))
            .replace("{namespace}", quote(namespace)),
        }
        if links == self._links:
            return
        for key in filter(links.get, links):
            # Past any XCom backend, as Airflow stores a link. It does so again as the worker exits.
            with suppress(Exception):
                BaseXCom.set(key, links[key], **_ids(ti))
        self._links = links
