"""What each page holds for one person: the values that its template takes."""

import math
from collections import Counter
from collections.abc import Awaitable, Iterable, Mapping
from functools import partial
from typing import Any

from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import PENDING
from airflow_provider_konduktor._core.jobs.watch.namespace_cache import Snapshot
from airflow_provider_konduktor._core.nodes.gpu_capacity import GpuCount, count_gpus
from airflow_provider_konduktor._core.pods.log_tail import last_lines_of
from airflow_provider_konduktor._core.serving.lookup import Described, describe, describe_ours
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.ui.cluster_reader import Line, StillReading, ask_each
from airflow_provider_konduktor.ui.jobs import STATES, Job
from airflow_provider_konduktor.ui.permissions import Rights
from airflow_provider_konduktor.ui.servers import Server
from airflow_provider_konduktor.ui.targets import Place

ROWS, LOG_LINES = 100, 500
Values = dict[str, Any]


def jobs(rights: Rights, places: list[Place], words: str, status: str, page: int) -> Values:
    snapshots, problems = _snapshots(rights, places, with_events=False)
    # By UID, since two connections may lead to one namespace.
    visible: dict[str, Job] = {}
    for place, snapshot in snapshots.items():
        for name, (*_, jobset) in snapshot.jobsets.items():
            if (uid := jobset["metadata"]["uid"]) not in visible and rights.on(jobset, place):
                visible[uid] = Job(place, snapshot, snapshot.state(name), rights.origin(jobset))
    found = [each for each in visible.values() if _has(words, each.names)]
    counts = Counter(each.status for each in found)
    chosen = sorted((each for each in found if status in ("", each.status)), key=lambda each: each.order)
    last = max(math.ceil(len(chosen) / ROWS), 1)
    page = min(max(page, 1), last)
    return {
        "jobs": chosen[(page - 1) * ROWS : page * ROWS],
        "counts": {each: counts[each] for each in STATES if counts[each] or each == status},
        "page": page,
        "last": last,
        "has_places": bool(places),
        "problems": problems,
    }


def job(rights: Rights, place: Place, name: str, number: int | None) -> Values:
    """A job that the person may not see looks like one that does not exist."""
    snapshots, problems = _snapshots(rights, [place], with_events=True)
    snapshot = snapshots.get(place)
    if not (snapshot and name in snapshot.jobsets and rights.on(jobset := snapshot.jobsets[name][-1], place)):
        return {"job": None, "problems": problems}
    found = Job(place, snapshot, snapshot.state(name), rights.origin(jobset))
    number = found.rank_to_read if number is None else number
    may_read = rights.on(jobset, place, logs=True)
    lines, instead = (
        _log(place, found.ranks.get(number)) if may_read else (None, "You may not read the logs of this DAG.")
    )
    log = {"number": number, "lines": lines, "instead": instead, "most": LOG_LINES}
    return {"job": found, "problems": problems, **log}


def servers(rights: Rights, places: list[Place], words: str = "", name: str | None = None) -> Values:
    """With no `name`, those that this provider made."""

    async def read(line: Line, namespace: str, _: Settings) -> list[Described]:
        async def ask() -> list[Described]:
            if name is None:
                return await describe_ours(line.cluster, namespace)
            return [one] if (one := await describe(line.cluster, RolloutRef(name, namespace))) else []

        return await line.recent(("servers", namespace, name), timings.page_server_cache, ask)

    answers, errors = ask_each(places, read)
    visible = {}
    for place, described in answers.items():
        for state, summary in described:
            dag_id = rights.origin(state.deployment).get("dag-id")
            if rights.on(state.deployment, place) and _has(
                words, (state.name, state.namespace, dag_id or "")
            ):
                visible[state.name, state.deployment["metadata"]["uid"]] = Server(state, summary, dag_id)
    return {"servers": [visible[key] for key in sorted(visible)], "problems": _told(rights, errors)}


def gpus(rights: Rights, places: list[Place]) -> Values:
    async def read(line: Line, _: str, settings: Settings) -> tuple[Line, list[GpuCount]]:
        count = partial(count_gpus, line.cluster, settings.gpu_formats())
        return line, await line.recent(("gpus",), timings.page_gpu_cache, count)

    answers, errors = ask_each(sorted({Place(each.conn_id) for each in places}), read)
    # Connections with the same credentials share a table.
    clusters: dict[Line, tuple[list[str], list[GpuCount]]] = {}
    for place, (line, counts) in answers.items():
        clusters.setdefault(line, ([], counts))[0].append(str(place))
    return {"clusters": clusters.values(), "problems": _told(rights, errors)}


def _has(words: str, names: Iterable[str]) -> bool:
    text = " ".join(names).casefold()
    return all(word in text for word in words.casefold().split())


def _snapshots(
    rights: Rights, places: list[Place], with_events: bool
) -> tuple[dict[Place, Snapshot], list[str]]:
    snapshots, errors = ask_each(
        places, lambda line, namespace, _: line.board(namespace).snapshot(with_events)
    )
    for place, each in snapshots.items():
        if each.outage:
            errors[place] = ClusterError(f"This is what was last seen. {each.outage}")
    return snapshots, _told(rights, errors)


def _log(place: Place, rank: Rank | None) -> tuple[list[str] | None, str]:
    """Its last lines, and what to say if there are none."""
    if rank is None or rank.phase == PENDING:
        return None, "It has not started." if rank else "It has no pod now, and a log goes with its pod."

    def read(line: Line, *_: object) -> Awaitable[list[str] | None]:
        tail = partial(last_lines_of, line.cluster, rank.log_source(), LOG_LINES)
        return line.recent(("log", rank.uid), timings.page_log_cache, tail)

    lines = ask_each([place], read)[0].get(place)
    return lines, "Its log cannot be read just now." if lines is None else "It has printed nothing yet."


def _told(rights: Rights, errors: Mapping[Place, BaseException]) -> list[str]:
    """An error names servers and accounts, so only those who may edit its connection get it."""

    def told(place: Place, error: BaseException) -> str:
        if isinstance(error, StillReading):
            return "Still reading from a cluster, so this is not all."
        if rights.on_connection(place.conn_id):
            return f"{place}: {error}"
        return "A cluster cannot be read, so this may not be all. Whoever may edit its connection sees why."

    return list(dict.fromkeys(told(*each) for each in errors.items()))
