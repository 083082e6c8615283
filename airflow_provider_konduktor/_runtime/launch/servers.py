"""Choose the entry of resources, and so the cluster, for a server's next version."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.entries import Entries, Entry
from airflow_provider_konduktor._core.manifests.identity import SERVER_LABEL
from airflow_provider_konduktor._core.plan.fit import Room
from airflow_provider_konduktor._core.plan.job import Plan
from airflow_provider_konduktor._core.serving import lookup
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.launch.chooser import Chooser


@dataclass(frozen=True)
class ServerTarget:
    """Where to roll out. `falls_back` says whether another entry is left, in case this one gets no nodes."""

    connection: str | None
    entries: Entries | None = None
    falls_back: bool = False


def choose_target(
    clusters: Clusters, plan: Plan, namespace: str | None, tried: Sequence[int], may_leave: bool, log: Logger
) -> ServerTarget:
    """Return the entry that a healthy server has, or else the first that has room and was not `tried`.

    A server that exists stays in its cluster, since its address would change. `may_leave` says whether a
    first version that gets no nodes is removed, so that the next entry may be in another cluster.
    """
    ref = JobRef(plan.name, clusters.session().namespace(namespace or plan.namespace))
    place = places.locate(clusters, places.DEPLOYMENT, ref)
    addresses = [entry.cluster for entry in plan.entries] or [None]
    if place.location and place.is_moving and place.location.connection in addresses:
        place = places.Place.of(place.location)  # Another run, or an earlier try, may be creating it there.
    state = (
        clusters.session(place.connection).call(lookup.read_state, place.rollout_ref)
        if plan.entries
        else None
    )
    is_pinned = bool(state or place.connection)
    if is_pinned and place.connection not in addresses:
        where = f"the cluster of {place.connection}" if place.connection else "the task's own cluster"
        text = f"has no entry in {where}, where {plan.name} runs. To move the server, delete it first."
        raise plan.loaded.error("resources", text)
    if not plan.entries:
        return ServerTarget(None)
    entries = plan.describe_entries(clusters.own_id)
    allowed = [
        index for index, address in enumerate(addresses) if not is_pinned or address == place.connection
    ]
    if state and not tried and (kept := _kept_entry(state, entries, allowed)) is not None:
        log.info("%s is healthy, so it keeps %s.", plan.name, entries.all[kept])
        return ServerTarget(place.connection, replace(entries, current=kept))
    candidates = [index for index in allowed if index not in tried] or allowed
    chooser = Chooser(
        clusters, plan, replace(entries, prefers_room=True), namespace, (SERVER_LABEL, plan.name)
    )
    entries = replace(entries, current=chooser.first(candidates, log))
    log.info("%s gets %s.", plan.name, entries.entry)
    others = (
        index
        for index in candidates
        if index not in (entries.current, *tried) and (may_leave or entries.is_in_same_cluster(index))
    )
    falls_back = any(chooser.fit(index).room < Room.NEVER for index in others)
    return ServerTarget(addresses[entries.current], entries, falls_back)


def _kept_entry(state: DeploymentState, entries: Entries, allowed: list[int]) -> int | None:
    """Return the Deployment's entry, if all its pods are ready and the task still lists that entry."""
    running = Entries.of(state.deployment)
    if not running or state.new_ready < state.replicas:
        return None

    def shape(entry: Entry) -> Entry:
        # A new version usually has a new image.
        return replace(entry, number=0, image_id="")

    same = [index for index in allowed if shape(entries.all[index]) == shape(running.entry)]
    return running.current if running.current in same else next(iter(same), None)
