"""Find a job or a server that was launched through one connection, and may be in another cluster by now."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from airflow_provider_konduktor._core.jobs.actions import lookup, stop
from airflow_provider_konduktor._core.jobs.actions import replace as replacing
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.kube import locations
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.locations import Location
from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import SUFFIX, name_prefix
from airflow_provider_konduktor._core.plan.server import ROLLOUT_ID_LENGTH
from airflow_provider_konduktor._core.serving.delete import delete_server
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome, RolloutRef
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import OnEvent, Session
from airflow_provider_konduktor.exceptions import ClusterError

JOBSET, DEPLOYMENT = "JobSet", "Deployment"
OutcomeT = TypeVar("OutcomeT", Outcome, RolloutOutcome)
T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    """Where to look for an object. `location` is what is stored, even if that is out of date."""

    connection: str | None
    ref: JobRef
    location: Location | None = None

    @classmethod
    def of(cls, location: Location) -> "Place":
        return cls(location.connection, JobRef(location.name, location.namespace, location.uid), location)

    @property
    def is_moving(self) -> bool:
        return bool(self.location and self.location.is_moving)

    @property
    def rollout_ref(self) -> RolloutRef:
        return RolloutRef(self.ref.name, self.ref.namespace)


async def exists(client: Client, kind: str, ref: JobRef) -> bool:
    """Return whether the job or the Deployment is in this cluster."""
    if (item := await client.find(kind, ref.namespace, ref.name)) is None:
        return kind == JOBSET and bool(await replacing.is_between_jobsets(client, ref))
    return ref.matches(item) and not is_terminating(item)


async def find_at(client: Client, location: Location) -> Place | None:
    """Return the object's place if it is in this cluster, which is the one that `location` names."""
    ref = JobRef(location.name, location.namespace, location.uid)
    if not location.uid:  # Its launcher is creating it, or has died since.
        item = await client.find(location.kind, ref.namespace, ref.name)
        if not (item and _has_owner(item, location.owner)):
            return None
        ref = JobRef.of(item)
    is_there = await exists(client, location.kind, ref)
    return Place(location.connection, ref, replace(location, moving_since=0)) if is_there else None


def _has_owner(item: Object, owner: str) -> bool:
    if not (history := RolloutHistory.of(item)):
        return lookup.is_owned_by(item, owner)
    rollouts = {version.id for version in (history.good, history.new) if version} | {history.claimed_by}
    return owner[:ROLLOUT_ID_LENGTH] in rollouts


async def has_moved_to(client: Client, kind: str, place: Place) -> bool:
    """Return whether an object that was seen to be deleted is at this place.

    A job may move back to the task's own cluster, and a server never does.
    """
    return bool(place.connection or (kind == JOBSET and place.ref.uid)) and await exists(
        client, kind, place.ref
    )


async def read_location(client: Client, kind: str, ref: JobRef, default_namespace: str) -> Location | None:
    """Return the location of an object that is not in this cluster.

    `ref` may have the namespace that the object has in its own cluster.
    """
    location = await locations.read(client, (ref.namespace, default_namespace), kind, ref.name)
    if location is None or (ref.uid and location.uid not in (None, ref.uid)):
        return None
    is_meant = ref.namespace in (location.namespace, location.metadata["namespace"]) or ref.uid
    here = replace(ref, namespace=location.metadata["namespace"])
    return location if is_meant and not await exists(client, kind, here) else None


def locate(clusters: Clusters, kind: str, ref: JobRef) -> Place:
    """Return where the object is. If it is nowhere, that is the connection's own cluster."""
    own = clusters.session()
    location = own.call(read_location, kind, ref, own.namespace(None))
    found = location and clusters.session(location.connection).call(find_at, location)
    return found or Place(None, ref, location)


def locate_settled(clusters: Clusters, kind: str, ref: JobRef) -> Place:
    """Do what `locate` does, but wait for an object that is between two clusters."""
    give_up_at = time.monotonic() + clusters.retry_timeout
    while (place := locate(clusters, kind, ref)).is_moving:
        if time.monotonic() >= give_up_at:
            raise ClusterError(f"{ref.name} is moving to another cluster. Try again in a moment.")
        clusters.session().sleep(timings.location_poll_interval)
    return place


def locate_logs(clusters: Clusters, ref: JobRef) -> Place:
    """Return where a job ran last, even if it is gone. Its name may be a task file's, for its latest job."""
    own, names = clusters.session(), name_prefix(ref.name) + SUFFIX
    place = locate_settled(clusters, JOBSET, ref)
    if place.connection:
        return place
    if place.location and place.location.uid:
        return Place.of(place.location)
    stored = [] if ref.uid else own.call(locations.list_all, ref.namespace)
    named = [each for each in stored if each.kind == JOBSET and each.uid and re.fullmatch(names, each.name)]
    if not named:
        return place
    states = own.call(lookup.list_states, ref.namespace, "")
    later = (state.ref.name for state in states if state.launched_at > named[-1].created_at)
    is_here = any(re.fullmatch(names, name) for name in later) or any(
        state.ref.name == ref.name for state in states
    )
    return place if is_here else Place.of(named[-1])


def read_elsewhere(
    clusters: Clusters, kind: str, namespace: str, read: Callable[[Session, Place], T | None], log: Logger
) -> list[T]:
    """Return what `read` finds for each of the namespace's jobs or servers that is in another cluster."""
    found, outages = [], dict[str | None, str | None]()
    for location in clusters.session().call(locations.list_all, namespace):
        if location.kind != kind or not (location.uid and location.connection):
            continue
        if location.connection not in outages:
            outages[location.connection] = clusters.outage(location.connection)
        if outage := outages[location.connection]:
            log.warning(
                "%s is in the cluster of %s, which cannot be read. %s",
                location.name,
                location.connection,
                outage,
            )
        elif item := read(clusters.session(location.connection), Place.of(location)):
            found.append(item)
    return found


def list_jobs(clusters: Clusters, namespace: str, selector: str, log: Logger) -> list[JobState]:
    """Return the namespace's jobs, and those that were launched from it into other clusters."""
    listed: dict[tuple[str | None, str], list[JobState]] = {}

    def read(session: Session, place: Place) -> JobState | None:
        if (key := (place.connection, place.ref.namespace)) not in listed:
            listed[key] = session.call(lookup.list_states, place.ref.namespace, selector)
        return next((state for state in listed[key] if state.ref == place.ref), None)

    here = clusters.session().call(lookup.list_states, namespace, selector)
    return here + read_elsewhere(clusters, JOBSET, namespace, read, log)


def delete(clusters: Clusters, kind: str, ref: JobRef) -> bool:
    """Delete a job or a server wherever it is, wait until its pods are gone, and return whether it existed.

    A launcher that is moving a job deletes the job itself when it finds the location gone.
    """
    own, existed = clusters.session(), False
    place = locate(clusters, kind, ref)
    while True:
        session = clusters.session(place.connection)
        if kind == JOBSET:
            existed |= session.call(stop.delete_and_wait, place.ref)
        else:
            existed |= session.call(delete_server, place.rollout_ref)
        if place.location and own.call(locations.delete_if_unchanged, place.location):
            return existed or place.is_moving
        had_location, place = place.location, locate(clusters, kind, ref)
        if not (had_location or place.location):
            return existed


def follow_job(
    clusters: Clusters,
    ref: JobRef,
    options: JobMonitorOptions,
    on_event: OnEvent,
    on_place: Callable[[Place], None],
) -> Outcome | None:
    """Follow a job through each cluster that it moves to, and call `on_place` for each."""

    def follow(place: Place, seconds: float | None) -> Outcome | None:
        on_place(place)
        tracked = options.position.tracking(on_event)
        return clusters.session(place.connection).follow(
            place.ref, replace(options, seconds=seconds), tracked
        )

    return _follow(clusters, JOBSET, ref, options.seconds, follow)


def follow_server(
    clusters: Clusters,
    ref: JobRef,
    options: RolloutMonitorOptions,
    on_event: OnEvent,
    on_place: Callable[[Place], None],
) -> RolloutOutcome | None:
    def follow(place: Place, seconds: float | None) -> RolloutOutcome | None:
        on_place(place)
        changed = replace(options, seconds=seconds, known_location=place.location)
        return clusters.session(place.connection).follow_rollout(place.rollout_ref, changed, on_event)

    return _follow(clusters, DEPLOYMENT, ref, options.seconds, follow)


def _follow(
    clusters: Clusters,
    kind: str,
    ref: JobRef,
    seconds: float | None,
    follow: Callable[[Place, float | None], OutcomeT | None],
) -> OutcomeT | None:
    until = time.monotonic() + (math.inf if seconds is None else seconds)
    outcome: OutcomeT | None = None
    while True:
        place, left = locate(clusters, kind, ref), max(until - time.monotonic(), 0)
        if place.is_moving:
            if not left:
                return None
            clusters.session().sleep(min(timings.location_poll_interval, left))
            continue
        if outcome and not clusters.session(place.connection).call(has_moved_to, kind, place):
            return outcome
        outcome = follow(place, None if seconds is None else left)
        if not (outcome and outcome.was_deleted):
            return outcome
        if isinstance(outcome, Outcome):
            ref = replace(ref, uid=outcome.job.uid)


def delete_if_stale(clusters: Clusters, location: Location, dry_run: bool = False) -> bool:
    """Delete a Service whose object is gone, unless a log store needs it, and return whether it was stale."""
    session = clusters.session(location.connection)
    has_logs = session.settings.log_store and time.time() < location.created_at + timings.log_store_lookback
    if location.is_moving or (has_logs and location.kind == JOBSET) or session.call(find_at, location):
        return False
    return dry_run or clusters.session().call(locations.delete_if_unchanged, location)
