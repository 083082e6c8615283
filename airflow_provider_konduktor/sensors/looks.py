"""A sensor's look at a JobSet, which goes on from where its last look stopped."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from airflow_provider_konduktor.arguments import LogRanks, chosen_ranks
from airflow_provider_konduktor.cluster.logs import Cursor
from airflow_provider_konduktor.hooks.connection import load_settings
from airflow_provider_konduktor.hooks.session import open_session
from airflow_provider_konduktor.jobs.events import Event, Found, Output
from airflow_provider_konduktor.jobs.follow import Following
from airflow_provider_konduktor.jobs.outcome import JobRef, Outcome
from airflow_provider_konduktor.reporting import log_event

if TYPE_CHECKING:
    from airflow.sdk.types import Logger

STORE_KEY = "konduktor.sensor"


def look(
    log: Logger,
    context: Context,
    conn_id: str | None,
    name: str,
    namespace: str | None,
    uid: str | None,
    log_ranks: LogRanks,
    seconds: float,
) -> Outcome | None:
    store, this_try = context["task_state_store"], str(context["ti"].id)
    kept: Any = store.get(STORE_KEY)
    # The store outlives a retry and a Clear, and each of those starts a new log.
    if not kept or kept["try"] != this_try:
        kept = {"try": this_try, "uid": uid, "cursors": {}}

    def on_event(event: Event) -> None:
        log_event(log, event)
        if isinstance(event, Found):
            kept["uid"] = event.job.uid
        elif isinstance(event, Output):
            kept["cursors"][event.stream] = list(event.cursor)

    cursors = {stream: Cursor(*cursor) for stream, cursor in kept["cursors"].items()}
    how = Following(chosen_ranks(log_ranks), seconds=seconds, cursors=cursors)
    with open_session(load_settings(conn_id)) as session:
        outcome = session.follow(JobRef(name, session.namespace(namespace), kept["uid"]), how, on_event)
    if outcome is None:
        store.set(STORE_KEY, kept)
    return outcome
