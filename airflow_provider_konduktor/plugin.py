"""Add the Konduktor pages to Airflow's UI.

Every task process loads Airflow's plugins, so the pages themselves are imported only at their first request.
"""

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


class LazyApp:
    """An ASGI app that imports the real app at its first request."""

    _app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            # The import is slow, and this event loop also answers the workers' heartbeats.
            self._app = (await asyncio.to_thread(import_module, "airflow_provider_konduktor.ui.app")).app
        await self._app(scope, receive, send)


def _view(path: str, destination: str, route: str) -> dict[str, str]:
    href = base_path() + PREFIX + path
    return {"name": "Konduktor", "href": href, "destination": destination, "url_route": route}


class KonduktorPlugin(AirflowPlugin):
    name = "konduktor"
    fastapi_apps = [{"app": LazyApp(), "url_prefix": PREFIX, "name": "Konduktor"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        _view("/", "nav", "konduktor"),
        _view(f"/task?{TASK_QUERY}", "task_instance", TAB_ROUTE),
    ]
