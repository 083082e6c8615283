"""The routes. A plugin's are open to anyone unless they say otherwise."""

from functools import partial
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse

from airflow_provider_konduktor.ui import contents
from airflow_provider_konduktor.ui.pages import render
from airflow_provider_konduktor.ui.permissions import Rights
from airflow_provider_konduktor.ui.targets import Place, configured, places, target_of

Asker = Annotated[Rights, Depends()]


def _require(allowed: bool) -> None:
    if not allowed:
        raise HTTPException(403, "Forbidden")


def _may_read_dags(rights: Asker) -> None:
    _require(rights.user.may_read_some_dag())


app = FastAPI(openapi_url=None, dependencies=[Depends(_may_read_dags)])


@app.get("/")
def jobs_page(request: Request, rights: Asker, q: str = "", state: str = "", page: int = 1) -> HTMLResponse:
    found = contents.jobs(rights, places(), q, state, page)
    return render(request, "jobs.html", q=q, state=state, **found)


@app.get("/job")
def job_page(
    request: Request,
    rights: Asker,
    name: str,
    conn_id: str = "",
    namespace: str = "",
    rank: int | None = None,
) -> HTMLResponse:
    place = Place(conn_id, namespace)
    found = contents.job(rights, place, name, rank) if place in places() else {"job": None}
    return render(request, "job.html", name=name, **found)


@app.get("/task")
def task_page(
    request: Request,
    rights: Asker,
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: str = "",
    rank: int | None = None,
) -> HTMLResponse:
    """For a task that is not mapped, Airflow leaves its placeholder in `map_index`."""
    _require(bool(dag_id) and rights.on_dag(dag_id))
    index = int(map_index) if map_index.isdecimal() and len(map_index) < 10 else -1
    tab = partial(render, request, embedded=True)
    if (target := target_of(dag_id, run_id, task_id, index)) is None:
        return tab("note.html", note="This task has no job or server, or none yet in this try.")
    place, chosen = Place(target.conn_id, target.namespace), configured()
    if chosen is not None and place not in chosen and Place(place.conn_id) not in chosen:
        return tab("note.html", note="Where this task runs is not in Airflow's [konduktor] ui_connections.")
    if target.kind == "JobSet":
        return tab("job.html", name=target.name, **contents.job(rights, place, target.name, rank))
    return tab("servers.html", q="", name=target.name, **contents.servers(rights, [place], name=target.name))


@app.get("/servers")
def servers_page(request: Request, rights: Asker, q: str = "") -> HTMLResponse:
    return render(request, "servers.html", q=q, name=None, **contents.servers(rights, places(), q))


@app.get("/gpus")
def gpus_page(request: Request, rights: Asker) -> HTMLResponse:
    _require(rights.user.may_see_cluster_activity())
    return render(request, "gpus.html", **contents.gpus(rights, places()))
