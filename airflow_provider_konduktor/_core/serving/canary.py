"""Start a canary beside a server's stable version, and start its promotion.

The canary has a Deployment of its own, which is rolled out and watched like any first version. The stable
Deployment's history says whether the canary is open, so a promotion and an abort exclude each other.
"""

import time
from dataclasses import dataclass, replace

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.servers.canary import (
    SUFFIX,
    CanaryLayout,
    canary_name,
    replica_count,
)
from airflow_provider_konduktor._core.plan.server import rollout_id, rollout_prefix
from airflow_provider_konduktor._core.serving import (
    canary_traffic,
    lookup,
    preconditions,
    stored_version,
    takeover,
)
from airflow_provider_konduktor._core.serving.conflicts import retry_on_conflict
from airflow_provider_konduktor._core.serving.delete import remove_ended_canary
from airflow_provider_konduktor._core.serving.endpoints import find_cluster_url, find_service
from airflow_provider_konduktor._core.serving.history import Canary, DagRun, RolloutPolicy
from airflow_provider_konduktor._core.serving.only_if_better import Comparison
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.request import (
    DesiredObjects,
    RolloutRequest,
    StartResult,
    StartStatus,
)
from airflow_provider_konduktor._core.serving.service_check import selects
from airflow_provider_konduktor._core.serving.start import changes_pods, start_rollout
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.serving.store import replace_history
from airflow_provider_konduktor._core.spec.server_rules import name_problem
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import RolloutFailed, SpecError


@dataclass(frozen=True)
class CanarySize:
    percent: int
    replicas: int | None = None


def canary_ref(stable: RolloutRef) -> RolloutRef:
    return replace(stable, name=canary_name(stable.name))


def check_name(name: str) -> None:
    if name_problem(canary_name(name)):
        raise SpecError(
            f"{name} is too long for a canary. Use a name of up to {63 - len(SUFFIX)} characters."
        )


@retry_on_conflict
async def is_needed(client: Client, request: RolloutRequest, desired: DesiredObjects) -> bool:
    """Return whether there is a stable version, and the new one has other pods."""
    state = await lookup.read_state(client, request.ref)
    if state and not takeover.dag_of(state.deployment):
        raise SpecError(f"{state.name} was not made by this provider. Take it over in a run without canary.")
    if not state or not (state.history.good or state.new_serves):
        # Another run's first version may be rolling out, and is then the stable one.
        return bool(state and state.history.in_progress)
    return bool(state.history.new) or await changes_pods(client, request, desired, state)


@retry_on_conflict
async def record_unneeded(client: Client, ref: RolloutRef, made_by: DagRun | None) -> str | None:
    """Record that this run had no stable version or no new pods, so that its promote task succeeds.

    Returns the URL for the run's judge, which is inside the cluster as a canary's would be.
    """
    if not (ref.rollout and (state := await lookup.read_state(client, ref))):
        return None
    record = Canary(id=ref.rollout, made_by=made_by, state="unneeded")
    await replace_history(client, state, state.history.with_canary(record))
    return await find_cluster_url(client, state)


async def start_canary(
    client: Client, request: RolloutRequest, desired: DesiredObjects, size: CanarySize
) -> StartResult:
    """Start the canary of the version that `request` describes, in place of any other canary."""
    ref, rollout = canary_ref(request.ref), request.ref.rollout or ""
    identity = replace(request.identity, name=rollout_prefix(ref.name, rollout), server=ref.name)
    # The route gets its weight before the watch ends, and the gateway must know the pods by then.
    watch_seconds = max(request.policy.watch_seconds, timings.endpoints_lag)
    policy = request.policy.model_copy(update={"watch_seconds": watch_seconds})
    own = RolloutRequest(
        ref, identity, policy, request.metadata, Comparison(), False, request.made_by, is_canary=True
    )

    @retry_on_conflict
    async def open_record() -> StartResult | tuple[CanaryLayout, str]:
        if not (state := await lookup.read_state(client, request.ref)):
            return StartResult(
                StartStatus.BLOCKED,
                f"{request.ref.name} has been deleted.",
                replace(request.ref, rollout=None),
            )
        blocked = await preconditions.blocking_reason(client, state, request, desired.fingerprint)
        if blocked := blocked or await preconditions.precheck(client, own):
            return blocked
        is_routed = bool(await canary_traffic.find_route(client, request.ref))
        replicas = size.replicas or replica_count(size.percent, state.replicas, is_routed)
        ports = await _ports(client, state, desired.objects(identity.name))
        history = state.history
        if not history.canary(rollout):
            history = history.with_canary_aborted(f"{policy.by} started another canary")
            record = Canary(
                id=rollout, made_by=request.made_by, percent=size.percent, takes_over=policy.take_over
            )
            await replace_history(client, state, history.with_canary(record))
        layout = CanaryLayout(state.deployment, identity, ports, replicas, is_routed)
        return layout, preconditions.comparison(state, request)[1]

    if isinstance(opened := await open_record(), StartResult):
        return opened
    layout, note = opened
    await remove_ended_canary(client, request.ref)
    objects = replace(
        desired, objects=lambda stem: layout.objects(desired.objects(stem)), release=desired.objects
    )
    result = await start_rollout(client, own, objects)
    return replace(result, note=result.note or note)


async def _ports(client: Client, stable: DeploymentState, objects: list[Object]) -> list[Object]:
    """Return the ports of the Service through which the new version will be reached."""
    services = [item for item in objects if item["kind"] == "Service" and item["spec"].get("ports")]
    services = [item for item in services if selects(item, objects[-1]["spec"]["template"])]
    named = (item for item in services if item["metadata"]["name"] == stable.name)
    if not (service := next(named, None) or next(iter(services), None) or await find_service(client, stable)):
        raise SpecError(
            f"{stable.name} has no Service, so a canary would get no traffic. Add one to the file."
        )
    return list(service["spec"]["ports"])


async def true_share(client: Client, ref: RolloutRef) -> tuple[float, str]:
    """Return the percentage of the requests that the server's canary gets, and how that comes about."""
    if route := await canary_traffic.find_route(client, ref):
        return canary_traffic.weight_of(route), f"by its weight in the HTTPRoute {ref.name}"
    stable, canary = [await lookup.read_state(client, each) for each in (ref, canary_ref(ref))]
    service = await find_service(client, stable) if stable else None
    if not (stable and canary and selects(service, canary.deployment["spec"]["template"])):
        return 0, f"since the Service of {ref.name} does not select its pods"
    total = canary.replicas + stable.count("readyReplicas")
    share = round(100 * canary.replicas / max(total, 1), 1)
    return share, f"since it has {canary.replicas} of the Service's {total} pods"


async def promote_none(client: Client, server: RolloutRef) -> StartResult:
    """Do nothing for a serve task that needed no canary. Any canary that is open is not the judged one."""
    if record := (await lookup.read_history(client, server)).open_canary:
        raise SpecError(
            f"canary is None, and {server.name} has a canary from {record.made_by}, which is left as it is. "
            f"To promote that one, pass its id {record.id}, or leave the argument out."
        )
    return StartResult(StartStatus.UNCHANGED, f"canary is None, so {server.name} has none to promote.")


async def start_promotion(
    client: Client, server: RolloutRef, token: str, policy: RolloutPolicy, wanted: str | DagRun | None
) -> StartResult:
    """Start to roll the canary's version out to the stable Deployment.

    `wanted` is a canary's id, or the run that must have started it, or None for whichever is open.
    """
    history = await lookup.read_history(client, server)
    matching = (each for each in history.canaries if wanted in (each.id, each.made_by))
    if not (record := next(matching, None) if wanted else history.open_canary):
        whose = f" from {wanted}" if isinstance(wanted, DagRun) else f" {wanted}" if wanted else ""
        raise RolloutFailed(f"{server.name} has no canary{whose} to promote.", "NoCanary")
    if record.state != "open":
        await remove_ended_canary(client, server)
        return preconditions.ended_canary(server.name, history, record.id)
    canary = await lookup.read_state(client, canary_ref(server))
    if canary and not canary.stable_ref:  # Another Deployment has the canary's name.
        canary = None
    if waiting := await preconditions.reason_to_wait(client, canary_ref(server), canary):
        return waiting
    if not (canary and (version := canary.history.good) and version.id == record.id):
        raise RolloutFailed(
            f"The canary of {server.name} cannot be promoted: its Deployment has gone.", "Deleted"
        )
    if canary.is_down(time.time()):
        problem = f"The canary of {server.name} has no ready pod, so it is not promoted."
        raise RolloutFailed(f"{problem} `kubectl describe deployment {canary.name}` may say why.", "NotReady")
    identity = stored_version.identity_of_owner(canary, server.name, token)
    desired = await stored_version.read_version(client, canary, version, identity)
    request = RolloutRequest(
        replace(server, rollout=rollout_id(token)),
        identity,
        policy.model_copy(update={"take_over": record.takes_over}),
        version.metadata,
        made_by=version.made_by,
        promotes=record.id,
    )
    return await start_rollout(client, request, desired)
