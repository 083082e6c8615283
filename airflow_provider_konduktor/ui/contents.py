"""Collect the values for each page's template, leaving out what the user may not see."""

import math
from collections import Counter
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import PENDING
from airflow_provider_konduktor._core.jobs.watch.namespace_cache import Snapshot
from airflow_provider_konduktor._core.nodes.gpu_capacity import GpuCount, count_gpus
from airflow_provider_konduktor._core.pods.log_tail import read_last_lines
from airflow_provider_konduktor._core.serving.lookup import Description, describe, describe_servers
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.versions import ServerVersion, versions_of
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.ui.cluster_reader import ClusterReader, StillReading, query_all
from airflow_provider_konduktor.ui.jobs import STATES, Job
from airflow_provider_konduktor.ui.permissions import Viewer
from airflow_provider_konduktor.ui.servers import Server
from airflow_provider_konduktor.ui.targets import Target

ROWS, LOG_LINES = 100, 500
Values = dict[str, Any]


def jobs(viewer: Viewer, targets: list[Target], words: str, status: str, page: int) -> Values:
    snapshots, problems = _snapshots(viewer, targets, with_events=False)
    # Jobs are keyed by UID, since two connections may lead to the same namespace.
    visible: dict[str, Job] = {}
    for target, snapshot in snapshots.items():
        for name, (*_, jobset) in snapshot.jobsets.items():
            uid = jobset["metadata"]["uid"]
            if uid not in visible and viewer.may_see(jobset, target):
                visible[uid] = Job(target, snapshot, snapshot.state(name), viewer.origin(jobset))
    found = [job for job in visible.values() if _matches(words, job.names)]
    counts = Counter(job.status for job in found)
    chosen = sorted((job for job in found if status in ("", job.status)), key=lambda job: job.order)
    last = max(math.ceil(len(chosen) / ROWS), 1)
    page = min(max(page, 1), last)
    return {
        "jobs": chosen[(page - 1) * ROWS : page * ROWS],
        "counts": {state: counts[state] for state in STATES if counts[state] or state == status},
        "page": page,
        "last": last,
        "has_targets": bool(targets),
        "problems": problems,
    }


def job(viewer: Viewer, target: Target, name: str, number: int | None) -> Values:
    """Return the values for one job's page.

    A job that the user may not see looks like one that does not exist.
    """
    snapshots, problems = _snapshots(viewer, [target], with_events=True)
    snapshot = snapshots.get(target)
    jobset = snapshot.jobsets[name][-1] if snapshot and name in snapshot.jobsets else None
    if not (snapshot and jobset and viewer.may_see(jobset, target)):
        return {"job": None, "problems": problems}
    found = Job(target, snapshot, snapshot.state(name), viewer.origin(jobset))
    number = found.default_rank if number is None else number
    lines, log_note = None, "You may not read the logs of this DAG."
    if viewer.may_see(jobset, target, logs=True):
        lines, log_note = _log(target, found.ranks.get(number))
    log = {"number": number, "lines": lines, "log_note": log_note, "max_lines": LOG_LINES}
    return {"job": found, "problems": problems, **log}


def servers(viewer: Viewer, targets: list[Target], words: str = "", name: str | None = None) -> Values:
    """Return the values for the Deployment `name`, or without a name, for all that this provider created."""

    async def read(reader: ClusterReader, namespace: str, _: Settings) -> list[Description]:
        async def fetch() -> list[Description]:
            if name is None:
                return await describe_servers(reader.cluster, namespace)
            server = await describe(reader.cluster, RolloutRef(name, namespace))
            return [server] if server else []

        return await reader.cached(("servers", namespace, name), timings.page_server_cache, fetch)

    results, errors = query_all(targets, read)
    visible = {}
    for target, described in results.items():
        for state, summary in described:
            dag_id = viewer.origin(state.deployment).get("dag-id")
            names = (state.name, state.namespace, dag_id or "")
            if viewer.may_see(state.deployment, target) and _matches(words, names):
                versions = [
                    _as_seen_by(viewer, version) for version in versions_of(state) if not state.stable_ref
                ]
                visible[state.name, state.deployment["metadata"]["uid"]] = Server(
                    state, summary, dag_id, versions
                )
    return {"servers": [visible[key] for key in sorted(visible)], "problems": _error_messages(viewer, errors)}


def gpus(viewer: Viewer, targets: list[Target]) -> Values:
    async def read(reader: ClusterReader, _: str, settings: Settings) -> tuple[ClusterReader, list[GpuCount]]:
        count = partial(count_gpus, reader.cluster, settings.gpu_formats())
        return reader, await reader.cached(("gpus",), timings.page_gpu_cache, count)

    results, errors = query_all(sorted({Target(target.conn_id) for target in targets}), read)
    # Connections with the same credentials share a table.
    clusters: dict[ClusterReader, tuple[list[str], list[GpuCount]]] = {}
    for target, (reader, counts) in results.items():
        clusters.setdefault(reader, ([], counts))[0].append(str(target))
    return {"clusters": clusters.values(), "problems": _error_messages(viewer, errors)}


def _matches(words: str, names: Iterable[str]) -> bool:
    text = " ".join(names).casefold()
    return all(word in text for word in words.casefold().split())


def _snapshots(
    viewer: Viewer, targets: list[Target], with_events: bool
) -> tuple[dict[Target, Snapshot], list[str]]:
    def read(reader: ClusterReader, namespace: str, _: Settings) -> Awaitable[Snapshot]:
        return reader.namespace_cache(namespace).snapshot(with_events)

    snapshots, errors = query_all(targets, read)
    for target, snapshot in snapshots.items():
        if snapshot.outage:
            errors[target] = ClusterError(f"This is what was last seen. {snapshot.outage}")
    return snapshots, _error_messages(viewer, errors)


def _as_seen_by(viewer: Viewer, version: ServerVersion) -> ServerVersion:
    """Hide the run of a version that another DAG made, if the user may not read that DAG."""
    is_hidden = version.dag_id and not viewer.may_read_dag(version.dag_id, False)
    return replace(version, dag_id=None, run_id=None, metadata={}) if is_hidden else version


def _log(target: Target, rank: Rank | None) -> tuple[list[str] | None, str]:
    """Return a rank's last lines, and the note to show if there are none."""
    if rank is None or rank.phase == PENDING:
        return None, "It has not started." if rank else "It has no pod now, and a log goes with its pod."

    def read(reader: ClusterReader, *_: object) -> Awaitable[list[str] | None]:
        tail = partial(read_last_lines, reader.cluster, rank.log_source(), LOG_LINES)
        return reader.cached(("log", rank.uid), timings.page_log_cache, tail)

    lines = query_all([target], read)[0].get(target)
    return lines, "Its log cannot be read just now." if lines is None else "It has printed nothing yet."


def _error_messages(viewer: Viewer, errors: Mapping[Target, BaseException]) -> list[str]:
    """Return the messages to show for the errors, without duplicates.

    An error can name servers and accounts, so only a user who may edit its connection sees its text.
    """

    def message(target: Target, error: BaseException) -> str:
        if isinstance(error, StillReading):
            return "Still reading from a cluster, so this is not all."
        if viewer.may_edit_connection(target.conn_id):
            return f"{target}: {error}"
        return "A cluster cannot be read, so this may not be all. Whoever may edit its connection sees why."

    return list(dict.fromkeys(message(target, error) for target, error in errors.items()))
