"""A sensor's look at a JobSet or a Deployment, which goes on from where its last look stopped."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.monitor.events import Event, LogPosition
from airflow_provider_konduktor._core.serving import monitor as rollouts
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome, RolloutRef
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.arguments import chosen_ranks
from airflow_provider_konduktor._runtime.connection.session import Session, open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from airflow_provider_konduktor._runtime.reporting import log_event
from airflow_provider_konduktor.triggers.deployment import DeploymentTrigger
from airflow_provider_konduktor.triggers.jobset import JobSetTrigger

if TYPE_CHECKING:
    from airflow_provider_konduktor.sensors.base import FollowingSensor
    from airflow_provider_konduktor.sensors.jobset import JobSetSensor

STORE_KEY = "konduktor.sensor"


def jobset_trigger(sensor: JobSetSensor, context: Context) -> JobSetTrigger | None:
    """None if there is nothing left to wait for."""
    with open_session(load_settings(sensor.konduktor_conn_id)) as session:
        ref = JobRef(sensor.name, _locate(sensor, context, session), sensor.uid)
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
        min_seconds=timings.min_deferral,
    )


def deployment_trigger(sensor: FollowingSensor, context: Context) -> DeploymentTrigger | None:
    """Likewise."""
    with _looking(sensor, context) as look:
        ref = RolloutRef(sensor.name, look.namespace)
        if look.session.follow_rollout(ref, rollouts.RolloutMonitorOptions(seconds=0), look.on_event):
            return None
    trigger = DeploymentTrigger(
        ref.name, ref.namespace, sensor.konduktor_conn_id, min_seconds=timings.min_deferral
    )
    # So that a trigger which starts after a rollback does not take the old version for the new.
    trigger.go_on_from(look.position, context["ti"])
    return trigger


def at_jobset(sensor: JobSetSensor, context: Context) -> Outcome | None:
    with _looking(sensor, context) as look:
        how = JobMonitorOptions(chosen_ranks(sensor.log_ranks), seconds=look.seconds, position=look.position)
        return look.session.follow(JobRef(sensor.name, look.namespace, sensor.uid), how, look.on_event)


def at_deployment(sensor: FollowingSensor, context: Context) -> RolloutOutcome | None:
    with _looking(sensor, context) as look:
        how = rollouts.RolloutMonitorOptions(seconds=look.seconds, position=look.position)
        return look.session.follow_rollout(RolloutRef(sensor.name, look.namespace), how, look.on_event)


def _locate(sensor: FollowingSensor, context: Context, session: Session) -> str:
    """The namespace. The task's links point there from now on."""
    namespace = session.namespace(sensor.namespace)
    sensor._link_to(context, sensor._kind, sensor.name, namespace, session.settings.grafana_url)
    return namespace


class _Look:
    """It lasts until the sensor's timeout, or in reschedule mode for no time at all."""

    def __init__(
        self, sensor: FollowingSensor, session: Session, namespace: str, position: LogPosition
    ) -> None:
        self.session = session
        self.position = position
        self.namespace = namespace
        self.seconds = 0 if sensor.reschedule else sensor.timeout
        self._log = sensor.log

    def on_event(self, event: Event) -> None:
        log_event(self._log, event)
        self.position.advance(event)


@contextmanager
def _looking(sensor: FollowingSensor, context: Context) -> Iterator[_Look]:
    store, this_try = context["task_state_store"], str(context["ti"].id)
    kept: Any = store.get(STORE_KEY)
    # The store outlives a retry and a Clear, and each of those starts a new log.
    position = LogPosition.from_json(kept if kept and kept["try"] == this_try else {})
    with open_session(load_settings(sensor.konduktor_conn_id)) as session, sensor._waking(session.interrupt):
        yield _Look(sensor, session, _locate(sensor, context, session), position)
    if sensor.reschedule:
        store.set(STORE_KEY, position.to_json() | {"try": this_try})
