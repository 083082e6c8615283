"""Puts the Konduktor pages into Airflow's UI. Every task loads this, so they load at their first request."""

from __future__ import annotations

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING

from airflow.plugins_manager import AirflowPlugin

from airflow_provider_konduktor.links import TAB_ROUTE, base_path

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

PREFIX = "/konduktor"
TASK_QUERY = "dag_id={DAG_ID}&run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}"


class Pages:
    _app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            # In a thread, since this loop also answers the workers' heartbeats.
            self._app = (await asyncio.to_thread(import_module, "airflow_provider_konduktor.ui.app")).app
        await self._app(scope, receive, send)


class KonduktorPlugin(AirflowPlugin):
    name = "konduktor"
    fastapi_apps = [{"app": Pages(), "url_prefix": PREFIX, "name": "Konduktor"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Konduktor",
            "href": f"{base_path()}{PREFIX}/",
            "destination": "nav",
            "url_route": "konduktor",
        },
        {
            "name": "Konduktor",
            "href": f"{base_path()}{PREFIX}/task?{TASK_QUERY}",
            "destination": "task_instance",
            "url_route": TAB_ROUTE,
        },
    ]
