"""Give a canary its share of a route's requests, and take that share away.

Each function reads the HTTPRoute before the stable Deployment's history, and writes under the route's
resourceVersion. So a monitor that has stalled cannot give traffic to a canary that has been aborted.
"""

import asyncio
import time

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import GENERATED_ANNOTATION
from airflow_provider_konduktor._core.manifests.servers.canary import canary_name
from airflow_provider_konduktor._core.serving import lookup
from airflow_provider_konduktor._core.serving.acceptance import route_problem
from airflow_provider_konduktor._core.serving.conflicts import retry_on_conflict
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.serving.store import write_history
from airflow_provider_konduktor._core.spec.deployment import DEPLOYMENT, ROUTE
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor._core.timings import timings


async def find_route(client: Client, stable: RolloutRef) -> Object | None:
    """Return the route that `serving.route` has made for the server. A manifest's own is never changed."""
    # A Role that lacks the rule for routes would get a 403.
    if (ROUTE, stable.name) not in (await lookup.read_history(client, stable)).objects:
        return None
    route = await client.find(ROUTE, stable.namespace, stable.name)
    return route if dig(route, "metadata", "annotations", GENERATED_ANNOTATION) else None


def weight_of(route: Object) -> int:
    """Return the canary's percentage of the route's requests."""
    backends, name = route["spec"]["rules"][0]["backendRefs"], canary_name(route["metadata"]["name"])
    return next((backend["weight"] for backend in backends if backend["name"] == name), 0)


@retry_on_conflict
async def add_weight(client: Client, canary: DeploymentState) -> Object | None:
    """Give the canary its weight in the server's route, and return that route, or None if it has none."""
    if not (
        (stable := canary.stable_ref) and canary.history.new and (route := await find_route(client, stable))
    ):
        return None
    record = (await lookup.read_history(client, stable)).open_canary
    service = await client.find("Service", canary.namespace, canary.name)
    if record and record.id == canary.history.new.id and service and weight_of(route) != record.percent:
        backend = {"name": canary.name, "port": service["spec"]["ports"][0]["port"], "weight": record.percent}
        return await _set_backends(client, route, backend)
    return route


@retry_on_conflict
async def remove_weight(client: Client, stable: RolloutRef, even_if_open: bool = False) -> None:
    """Send all requests to the stable version, and wait until the gateway confirms that."""
    if not (route := await find_route(client, stable)):
        return
    if not even_if_open and await is_open(client, stable, await lookup.find_canary(client, stable)):
        return
    # A promotion or an earlier try may have removed the weight, and the gateway may not know that yet.
    changed: Object | None = await _set_backends(client, route, None) if weight_of(route) else route
    give_up_at = time.monotonic() + timings.route_change_timeout
    while (
        changed
        and (problem := route_problem(changed))
        and not problem.is_final
        and time.monotonic() < give_up_at
    ):
        await asyncio.sleep(timings.acceptance_poll_interval)
        changed = await client.find(ROUTE, stable.namespace, stable.name)


def with_live_weights(desired: list[Object], live: Object | None) -> list[Object]:
    """Return `desired` with the canary's weight, if the route that `serving.route` has made has one now."""
    if not (live and dig(live, "metadata", "annotations", GENERATED_ANNOTATION) and weight_of(live)):
        return desired
    rules = {"rules": live["spec"]["rules"]}
    return [item | {"spec": item["spec"] | rules} if item["kind"] == ROUTE else item for item in desired]


async def is_open(client: Client, stable: RolloutRef, canary: Object | None) -> bool:
    """Return whether the Deployment `canary` belongs to the server's open canary."""
    if not (canary and (record := (await lookup.read_history(client, stable)).open_canary)):
        return False
    own = DeploymentState(canary).history
    return record.id in {own.claimed_by, *(each.id for each in (own.good, own.new) if each)}


@retry_on_conflict
async def abort(
    client: Client, stable: RolloutRef, canary: str, cause: str, rolled_back_by: str = ""
) -> None:
    """Record that the canary is aborted, if it is still open. After this, no run can start to promote it."""
    if live := await client.find(DEPLOYMENT, stable.namespace, stable.name):
        history = DeploymentState(live).history
        if history.open_canary and history.open_canary.id == canary:
            await write_history(client, live, history.with_canary_aborted(cause, rolled_back_by))


async def _set_backends(client: Client, route: Object, canary: Object | None) -> Object:
    metadata, [rule, *other_rules] = route["metadata"], route["spec"]["rules"]
    stable = rule["backendRefs"][0] | {"weight": 100 - (canary["weight"] if canary else 0)}
    rules = [rule | {"backendRefs": [stable, canary] if canary else [stable]}, *other_rules]
    patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "spec": {"rules": rules}}
    return await client.patch(ROUTE, metadata["namespace"], metadata["name"], patch)
