"""Poke a JobSet or a Deployment for a sensor, continuing from the log position of the last poke."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome, RolloutRef
from airflow_provider_konduktor._runtime.arguments import LogRanks, chosen_ranks
from airflow_provider_konduktor._runtime.connection.session import Session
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
        self, options: SensorOptions, task: TaskHandle, session: Session, position: LogPosition
    ) -> None:
        self.position = position
        self.namespace = session.namespace(options.namespace)
        self._name = options.name
        self._seconds = 0 if options.reschedule else options.timeout
        self._session = session
        self._on_event = event_logger(task.log, position)
        task.link_to(session, options.kind, options.name, self.namespace)

    def follow_jobset(self, uid: str | None, log_ranks: LogRanks) -> Outcome | None:
        ranks = chosen_ranks(log_ranks)
        options = JobMonitorOptions(ranks, seconds=self._seconds, position=self.position, recovers=True)
        return self._session.follow(JobRef(self._name, self.namespace, uid), options, self._on_event)

    def follow_deployment(self, once: bool = False) -> RolloutOutcome | None:
        options = RolloutMonitorOptions(seconds=0 if once else self._seconds, position=self.position)
        return self._session.follow_rollout(RolloutRef(self._name, self.namespace), options, self._on_event)

    def unfinished_jobset(self, uid: str | None) -> JobRef | None:
        """Return the JobSet for a trigger to wait for, or None if it has already ended."""
        ref = JobRef(self._name, self.namespace, uid)
        jobset = self._session.call(find_jobset, ref)
        if jobset is None or is_terminating(jobset):
            return ref
        # With the UID, a trigger that starts after the JobSet's deletion does not wait for another one.
        return None if JobState(jobset, ()).end_condition else JobRef.of(jobset)


@contextmanager
def poking(options: SensorOptions, task: TaskHandle) -> Iterator[Poke]:
    """Yield a poke, and in reschedule mode save its log position for the next one."""
    store, this_try = task.context["task_state_store"], str(task.context["ti"].id)
    stored: Any = store.get(STORE_KEY)
    # The store outlives a retry and a Clear, and each of those starts a new log.
    position = LogPosition.from_json(stored if stored and stored["try"] == this_try else {})
    with task.session() as session:
        yield Poke(options, task, session, position)
    if options.reschedule:
        store.set(STORE_KEY, position.to_json() | {"try": this_try})
