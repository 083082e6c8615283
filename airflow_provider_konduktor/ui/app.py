"""The routes. A plugin's are open to anyone unless they say otherwise."""

import math
from collections import Counter
from functools import partial
from typing import Annotated, Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse

from airflow_provider_konduktor.hooks.connection import Settings
from airflow_provider_konduktor.jobs.board import Snapshot
from airflow_provider_konduktor.jobs.last_lines import last_lines_of
from airflow_provider_konduktor.jobs.state import PENDING
from airflow_provider_konduktor.nodes.census import GpuCount, count_gpus
from airflow_provider_konduktor.serving.lookup import Described, describe, describe_ours
from airflow_provider_konduktor.serving.outcome import RolloutRef
from airflow_provider_konduktor.ui.jobs import STATES, Job
from airflow_provider_konduktor.ui.pages import page as render
from airflow_provider_konduktor.ui.pages import problems
from airflow_provider_konduktor.ui.places import Place, configured, places, target_of
from airflow_provider_konduktor.ui.reading import Line, ask_each
from airflow_provider_konduktor.ui.rights import Rights
from airflow_provider_konduktor.ui.servers import Server

ROWS, LOG_LINES = 100, 500
# For how long an answer serves every viewer. Counting GPUs lists every pod of the cluster.
LOG_SECONDS, SERVER_SECONDS, GPU_SECONDS = 2, 6, 30
Asker = Annotated[Rights, Depends()]


def _require(allowed: bool) -> None:
    if not allowed:
        raise HTTPException(403, "Forbidden")


def _may_read_dags(rights: Asker) -> None:
    _require(rights.on_some_dag())


app = FastAPI(openapi_url=None, dependencies=[Depends(_may_read_dags)])


@app.get("/")
def jobs_page(request: Request, rights: Asker, q: str = "", state: str = "", page: int = 1) -> HTMLResponse:
    snapshots, errors = ask_each(places(), lambda line, namespace, _: line.board(namespace).snapshot())
    # By UID, since two connections may lead to one namespace.
    visible: dict[str, Job] = {}
    for place, snapshot in snapshots.items():
        for name, (*_, jobset) in snapshot.jobsets.items():
            if (uid := jobset["metadata"]["uid"]) not in visible and rights.on(jobset, place):
                visible[uid] = Job(place, snapshot, snapshot.state(name), rights.origin(jobset))
    words = q.casefold().split()
    found = [job for job in visible.values() if job.matches(words)]
    counts = Counter(job.status for job in found)
    chosen = sorted((job for job in found if state in ("", job.status)), key=lambda job: job.order)
    last = max(math.ceil(len(chosen) / ROWS), 1)
    page = min(max(page, 1), last)
    return render(
        request,
        "jobs.html",
        jobs=chosen[(page - 1) * ROWS : page * ROWS],
        counts={each: counts[each] for each in STATES if counts[each] or each == state},
        q=q,
        state=state,
        page=page,
        last=last,
        has_places=bool(snapshots or errors),
        problems=problems(rights, _troubles(snapshots) | errors),
    )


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
    return render(
        request,
        "job.html",
        name=name,
        **(_job(rights, place, name, rank) if place in places() else {"job": None}),
    )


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
    _require(bool(dag_id) and rights.on_dag(dag_id, DagAccessEntity.TASK_INSTANCE))
    index = int(map_index) if map_index.isdecimal() and len(map_index) < 10 else -1
    tab = partial(render, request, embedded=True)
    if (target := target_of(dag_id, run_id, task_id, index)) is None:
        return tab("note.html", note="This task has no job or server, or none yet in this try.")
    place, chosen = Place(target.conn_id, target.namespace), configured()
    if chosen is not None and place not in chosen and Place(place.conn_id) not in chosen:
        return tab("note.html", note="Where this task runs is not in Airflow's [konduktor] ui_connections.")
    if target.kind == "JobSet":
        return tab("job.html", name=target.name, **_job(rights, place, target.name, rank))
    return tab("servers.html", q="", name=target.name, **_servers(rights, [place], target.name))


@app.get("/servers")
def servers_page(request: Request, rights: Asker, q: str = "") -> HTMLResponse:
    return render(
        request, "servers.html", q=q, name=None, **_servers(rights, places(), words=q.casefold().split())
    )


@app.get("/gpus")
def gpus_page(request: Request, rights: Asker) -> HTMLResponse:
    async def count(line: Line, _: str, settings: Settings) -> tuple[Line, list[GpuCount]]:
        return line, await line.recent(
            ("gpus",), GPU_SECONDS, partial(count_gpus, line.cluster, settings.gpu_formats())
        )

    _require(rights.on_gpus())
    answers, errors = ask_each(sorted({Place(each.conn_id) for each in places()}), count)
    clusters: dict[Line, tuple[list[str], list[GpuCount]]] = {}
    for place, (line, counts) in answers.items():
        clusters.setdefault(line, ([], counts))[0].append(str(place))
    return render(request, "gpus.html", clusters=clusters.values(), problems=problems(rights, errors))


def _troubles(snapshots: dict[Place, Snapshot]) -> dict[Place, Any]:
    return {
        place: f"This is what was last seen. {each.trouble}"
        for place, each in snapshots.items()
        if each.trouble
    }


def _job(rights: Rights, place: Place, name: str, number: int | None) -> dict[str, Any]:
    """A job that the person may not see looks like one that does not exist."""
    snapshots, errors = ask_each(
        [place], lambda line, namespace, _: line.board(namespace).snapshot(with_events=True)
    )
    snapshot, troubles = snapshots.get(place), problems(rights, _troubles(snapshots) | errors)
    if not (snapshot and name in snapshot.jobsets and rights.on(jobset := snapshot.jobsets[name][-1], place)):
        return {"job": None, "problems": troubles}
    job = Job(place, snapshot, snapshot.state(name), rights.origin(jobset))
    number = job.rank_to_read if number is None else number
    rank, lines = job.ranks.get(number), None
    if not rights.on(jobset, place, DagAccessEntity.TASK_LOGS):
        instead = "You may not read the logs of this DAG."
    elif rank is None or rank.phase == PENDING:
        instead = "It has not started." if rank else "It has no pod now, and a log goes with its pod."
    else:
        source = rank.log_source()

        def read(line: Line, *_: object) -> Any:
            return line.recent(
                ("log", rank.uid), LOG_SECONDS, partial(last_lines_of, line.cluster, source, LOG_LINES)
            )

        lines = ask_each([place], read)[0].get(place)
        instead = "Its log cannot be read just now." if lines is None else "It has printed nothing yet."
    return {
        "job": job,
        "number": number,
        "lines": lines,
        "instead": instead,
        "most": LOG_LINES,
        "problems": troubles,
    }


def _servers(
    rights: Rights, within: list[Place], name: str | None = None, words: list[str] | None = None
) -> dict[str, Any]:
    """With no `name`, those that this provider made."""

    async def read(line: Line, namespace: str, _: Settings) -> list[Described]:
        async def ask() -> list[Described]:
            if name is None:
                return await describe_ours(line.cluster, namespace)
            return [one] if (one := await describe(line.cluster, RolloutRef(name, namespace))) else []

        return await line.recent(("servers", namespace, name), SERVER_SECONDS, ask)

    answers, errors = ask_each(within, read)
    visible = {
        state.deployment["metadata"]["uid"]: Server(
            state, summary, rights.origin(state.deployment).get("dag-id")
        )
        for place, found in answers.items()
        for state, summary in found
        if rights.on(state.deployment, place)
    }
    servers = [
        each
        for each in visible.values()
        if all(
            word in f"{each.state.name} {each.state.namespace} {each.dag_id or ''}".casefold()
            for word in words or ()
        )
    ]
    return {
        "servers": sorted(servers, key=lambda each: each.state.name),
        "problems": problems(rights, errors),
    }
