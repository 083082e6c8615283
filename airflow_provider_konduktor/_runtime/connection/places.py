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
from airflow_provider_konduktor._core.kube import forwarding
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.forwarding import Forward
from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.identity import SUFFIX, name_prefix
from airflow_provider_konduktor._core.serving.delete import delete_server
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
    """Where to look for an object. `forward` is its record, even if the object is not where that says."""

    connection: str | None
    ref: JobRef
    forward: Forward | None = None

    @classmethod
    def of(cls, forward: Forward) -> "Place":
        return cls(forward.connection, JobRef(forward.name, forward.namespace, forward.uid), forward)

    @property
    def is_moving(self) -> bool:
        return bool(self.forward and self.forward.is_moving)

    def settled(self) -> "Place":
        """Return this place, for an object that has been seen there."""
        return replace(self, forward=self.forward and replace(self.forward, moving_since=0))

    @property
    def rollout_ref(self) -> RolloutRef:
        return RolloutRef(self.ref.name, self.ref.namespace)


async def exists(client: Client, kind: str, ref: JobRef) -> bool:
    """Return whether the job or the Deployment is in this cluster."""
    if (item := await client.find(kind, ref.namespace, ref.name)) is None:
        return kind == JOBSET and bool(await replacing.is_between_jobsets(client, ref))
    return ref.matches(item) and not is_terminating(item)


async def has_moved_to(client: Client, kind: str, place: Place) -> bool:
    """Return whether an object that was seen to be deleted is at this place. Only a job comes back home."""
    return bool(place.connection or (kind == JOBSET and place.ref.uid)) and await exists(
        client, kind, place.ref
    )


async def read_forward(client: Client, kind: str, ref: JobRef, default_namespace: str) -> Forward | None:
    """Return the record of an object that is not in this cluster.

    `ref` may have the namespace that the object has in its own cluster.
    """
    forward = await forwarding.read(client, (ref.namespace, default_namespace), kind, ref.name)
    if forward is None or (ref.uid and forward.uid not in (None, ref.uid)):
        return None
    is_meant = ref.namespace in (forward.namespace, forward.metadata["namespace"]) or ref.uid
    here = replace(ref, namespace=forward.metadata["namespace"])
    return forward if is_meant and not await exists(client, kind, here) else None


def locate(clusters: Clusters, kind: str, ref: JobRef) -> Place:
    """Return where the object is. If it is nowhere, that is the connection's own cluster."""
    own = clusters.session()
    forward = own.call(read_forward, kind, ref, own.namespace(None))
    if (
        forward
        and forward.uid
        and clusters.session(forward.connection).call(exists, kind, Place.of(forward).ref)
    ):
        return Place.of(forward).settled()
    return Place(None, ref, forward)


def locate_settled(clusters: Clusters, kind: str, ref: JobRef) -> Place:
    """Do what `locate` does, but wait for an object that is between two clusters."""
    give_up_at = time.monotonic() + clusters.retry_timeout
    while (place := locate(clusters, kind, ref)).is_moving:
        if time.monotonic() >= give_up_at:
            raise ClusterError(f"{ref.name} is on its way to another cluster. Try again in a moment.")
        clusters.session().sleep(timings.forward_poll_interval)
    return place


def locate_logs(clusters: Clusters, ref: JobRef) -> Place:
    """Return where a job ran last, even if it is gone. Its name may be a task file's, for its latest job."""
    own, names = clusters.session(), name_prefix(ref.name) + SUFFIX
    place = locate_settled(clusters, JOBSET, ref)
    if place.forward and place.forward.uid:
        return Place.of(place.forward)
    forwards = [] if ref.uid else own.call(forwarding.list_all, ref.namespace)
    named = [each for each in forwards if each.kind == JOBSET and each.uid and re.fullmatch(names, each.name)]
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
    for forward in clusters.session().call(forwarding.list_all, namespace):
        if forward.kind != kind or not (forward.uid and forward.connection):
            continue
        if forward.connection not in outages:
            outages[forward.connection] = clusters.outage(forward.connection)
        if outage := outages[forward.connection]:
            log.warning(
                "%s is in the cluster of %s, which cannot be read. %s",
                forward.name,
                forward.connection,
                outage,
            )
        elif item := read(clusters.session(forward.connection), Place.of(forward)):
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

    A launcher that is moving a job deletes the job itself when it finds the record gone.
    """
    own, existed = clusters.session(), False
    place = locate(clusters, kind, ref)
    while True:
        session = clusters.session(place.connection)
        if kind == JOBSET:
            existed |= session.call(stop.delete_and_wait, place.ref)
        else:
            existed |= session.call(delete_server, place.rollout_ref)
        if place.forward and own.call(forwarding.delete_if_unchanged, place.forward):
            return existed or place.is_moving
        had_forward, place = place.forward, locate(clusters, kind, ref)
        if not (had_forward or place.forward):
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
        changed = replace(options, seconds=seconds, known_forward=place.forward)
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
            clusters.session().sleep(min(timings.forward_poll_interval, left))
            continue
        if outcome and not clusters.session(place.connection).call(has_moved_to, kind, place):
            return outcome
        outcome = follow(place, None if seconds is None else left)
        if not (outcome and outcome.was_deleted):
            return outcome
        if isinstance(outcome, Outcome):
            ref = replace(ref, uid=outcome.job.uid)


def delete_stale_forwards(
    clusters: Clusters, namespace: str, selector: str, dry_run: bool = False
) -> list[Forward]:
    """Delete and return the records whose objects are gone, unless a log store still needs them."""
    own, stale = clusters.session(), []
    forwards = own.call(forwarding.list_all, namespace, selector)
    answering = {
        address for address in {each.connection for each in forwards} if not clusters.outage(address)
    }
    for forward in forwards:
        if forward.is_moving or forward.connection not in answering:
            continue
        session = clusters.session(forward.connection)
        has_logs = (
            session.settings.log_store and time.time() < forward.created_at + timings.log_store_lookback
        )
        if (has_logs and forward.kind == JOBSET) or session.call(exists, forward.kind, Place.of(forward).ref):
            continue
        if dry_run or own.call(forwarding.delete_if_unchanged, forward):
            stale.append(forward)
    return stale
