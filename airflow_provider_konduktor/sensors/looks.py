"""A sensor's look at a JobSet, which goes on from where its last look stopped."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from airflow_provider_konduktor.arguments import chosen_ranks
from airflow_provider_konduktor.hooks.connection import load_settings
from airflow_provider_konduktor.hooks.session import open_session
from airflow_provider_konduktor.jobs.events import Bookmark, Event
from airflow_provider_konduktor.jobs.follow import Following
from airflow_provider_konduktor.jobs.lookup import find_jobset
from airflow_provider_konduktor.jobs.outcome import JobRef, Outcome
from airflow_provider_konduktor.jobs.state import JobState
from airflow_provider_konduktor.reporting import log_event
from airflow_provider_konduktor.triggers.jobset import HANDOVER_SECONDS, JobSetTrigger

if TYPE_CHECKING:
    from airflow_provider_konduktor.sensors.jobset import JobSetSensor

STORE_KEY = "konduktor.sensor"


def trigger_unless_over(sensor: JobSetSensor) -> JobSetTrigger | None:
    """None if there is nothing left to wait for."""
    with open_session(load_settings(sensor.konduktor_conn_id)) as session:
        ref = JobRef(sensor.name, session.namespace(sensor.namespace), sensor.uid)
        jobset = session.call(find_jobset, ref)
    if jobset and "deletionTimestamp" not in jobset["metadata"]:
        if JobState(jobset, ()).ending:
            return None
        # So that a trigger which starts after its deletion does not wait for another.
        ref = JobRef.of(jobset)
    return JobSetTrigger(
        ref.name,
        ref.namespace,
        sensor.konduktor_conn_id,
        uid=ref.uid,
        log_ranks=sensor.log_ranks,
        min_seconds=HANDOVER_SECONDS,
    )


def look(sensor: JobSetSensor, context: Context) -> Outcome | None:
    """Follow the JobSet until the sensor's timeout, or in reschedule mode for no time at all."""
    store, this_try = context["task_state_store"], str(context["ti"].id)
    kept: Any = store.get(STORE_KEY)
    # The store outlives a retry and a Clear, and each of those starts a new log.
    bookmark = Bookmark.from_json(kept if kept and kept["try"] == this_try else {})

    def on_event(event: Event) -> None:
        log_event(sensor.log, event)
        bookmark.advance(event)

    seconds = 0 if sensor.reschedule else sensor.timeout
    how = Following(chosen_ranks(sensor.log_ranks), seconds=seconds, bookmark=bookmark)
    with open_session(load_settings(sensor.konduktor_conn_id)) as session:
        ref = JobRef(sensor.name, session.namespace(sensor.namespace), sensor.uid)
        with sensor._waking(session.interrupt):
            outcome = session.follow(ref, how, on_event)
    if outcome is None:
        store.set(STORE_KEY, bookmark.to_json() | {"try": this_try})
    return outcome
