"""Poke a JobSet or a Deployment for a sensor, continuing from the log position of the last poke."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from airflow_provider_konduktor._core.jobs.actions import lookup
from airflow_provider_konduktor._core.jobs.status.fallback import may_go_on
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome
from airflow_provider_konduktor._runtime.arguments import LogRanks, chosen_ranks
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.reporting import event_logger
from airflow_provider_konduktor._runtime.task import TaskHandle

STORE_KEY = "konduktor.sensor"


@dataclass(frozen=True)
class SensorOptions:
    """The arguments of a sensor, whose `kind` is "JobSet" or "Deployment"."""

    kind: str
    name: str
    namespace: str | None
    timeout: float
    reschedule: bool


class Poke:
    """One poke, which lasts until the sensor's timeout, or in reschedule mode for a single check."""

    def __init__(
        self, options: SensorOptions, task: TaskHandle, clusters: Clusters, position: LogPosition
    ) -> None:
        self.position = position
        self.namespace = clusters.session().namespace(options.namespace)
        self._options = options
        self._seconds = 0 if options.reschedule else options.timeout
        self._task = task
        self._clusters = clusters
        self._on_event = event_logger(task.log, position)

    def follow_jobset(self, uid: str | None, log_ranks: LogRanks) -> Outcome | None:
        ranks = chosen_ranks(log_ranks)
        options = JobMonitorOptions(ranks, seconds=self._seconds, position=self.position, recovers=True)
        ref = JobRef(self._options.name, self.namespace, uid or self.position.progress.uid)
        return places.follow_job(self._clusters, ref, options, self._on_event, self._link_to)

    def follow_deployment(self, once: bool = False) -> RolloutOutcome | None:
        options = RolloutMonitorOptions(seconds=0 if once else self._seconds, position=self.position)
        ref = JobRef(self._options.name, self.namespace)
        return places.follow_server(self._clusters, ref, options, self._on_event, self._link_to)

    def unfinished_jobset(self, uid: str | None) -> JobRef | None:
        """Return the JobSet for a trigger to wait for, or None if it has already ended."""
        ref = JobRef(self._options.name, self.namespace, uid)
        place = places.locate(self._clusters, places.JOBSET, ref)
        self._link_to(place)
        session = self._clusters.session(place.connection)
        jobset = session.call(lookup.find_jobset, place.ref)
        if jobset is None or is_terminating(jobset):
            return ref
        state = JobState(jobset, ())
        if state.end_condition and not (
            state.entries and may_go_on(session.call(lookup.get_state, state.ref) or state)
        ):
            return None
        # With the UID, a trigger that starts after the JobSet's deletion does not wait for another one.
        return replace(ref, uid=state.ref.uid)

    def _link_to(self, place: places.Place) -> None:
        self._task.link_to(
            self._clusters, place.connection, self._options.kind, place.ref.name, place.ref.namespace
        )


@contextmanager
def poking(options: SensorOptions, task: TaskHandle) -> Iterator[Poke]:
    """Yield a poke, and in reschedule mode save its log position for the next one."""
    store, this_try = task.context["task_state_store"], str(task.context["ti"].id)
    stored: Any = store.get(STORE_KEY)
    # The store outlives a retry and a Clear, and each of those starts a new log.
    position = LogPosition.from_json(stored if stored and stored["try"] == this_try else {})
    with task.clusters() as clusters:
        yield Poke(options, task, clusters, position)
    if options.reschedule:
        store.set(STORE_KEY, position.to_json() | {"try": this_try})
