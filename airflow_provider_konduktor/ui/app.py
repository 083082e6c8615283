"""Define the pages' routes.

Airflow leaves a plugin's routes open to anyone, so this app checks permissions itself.
"""

from functools import partial
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse

from airflow_provider_konduktor.ui import contents
from airflow_provider_konduktor.ui.pages import render
from airflow_provider_konduktor.ui.permissions import Viewer
from airflow_provider_konduktor.ui.targets import Target, configured, link_target_of, targets

CurrentViewer = Annotated[Viewer, Depends()]


def _require(allowed: bool) -> None:
    if not allowed:
        raise HTTPException(403, "Forbidden")


def _may_read_dags(viewer: CurrentViewer) -> None:
    _require(viewer.user.may_read_some_dag())


app = FastAPI(openapi_url=None, dependencies=[Depends(_may_read_dags)])


@app.get("/")
def jobs_page(
    request: Request, viewer: CurrentViewer, q: str = "", state: str = "", page: int = 1
) -> HTMLResponse:
    found = contents.jobs(viewer, targets(), q, state, page)
    return render(request, "jobs.html", q=q, state=state, **found)


@app.get("/job")
def job_page(
    request: Request,
    viewer: CurrentViewer,
    name: str,
    conn_id: str = "",
    namespace: str = "",
    rank: int | None = None,
) -> HTMLResponse:
    target = Target(conn_id, namespace)
    found = contents.job(viewer, target, name, rank) if target in targets() else {"job": None}
    return render(request, "job.html", name=name, **found)


@app.get("/task")
def task_page(
    request: Request,
    viewer: CurrentViewer,
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: str = "",
    rank: int | None = None,
) -> HTMLResponse:
    """Render the Konduktor tab of a task instance.

    For a task that is not mapped, Airflow leaves its own placeholder in `map_index`.
    """
    _require(bool(dag_id) and viewer.may_read_dag(dag_id))
    index = int(map_index) if map_index.isdecimal() and len(map_index) < 10 else -1
    tab = partial(render, request, embedded=True)
    if (link := link_target_of(dag_id, run_id, task_id, index)) is None:
        return tab("note.html", note="This task has no job or server, or none yet in this try.")
    target = Target(link.conn_id, link.namespace)
    allowed = configured()
    if allowed is not None and target not in allowed and Target(target.conn_id) not in allowed:
        return tab("note.html", note="Where this task runs is not in Airflow's [konduktor] ui_connections.")
    if link.kind == "JobSet":
        return tab("job.html", name=link.name, **contents.job(viewer, target, link.name, rank))
    found = contents.servers(viewer, [target], name=link.name)
    return tab("servers.html", q="", name=link.name, **found)


@app.get("/servers")
def servers_page(request: Request, viewer: CurrentViewer, q: str = "") -> HTMLResponse:
    return render(request, "servers.html", q=q, name=None, **contents.servers(viewer, targets(), q))


@app.get("/gpus")
def gpus_page(request: Request, viewer: CurrentViewer) -> HTMLResponse:
    _require(viewer.user.may_see_cluster_activity())
    return render(request, "gpus.html", **contents.gpus(viewer, targets()))
