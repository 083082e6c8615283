"""End a rollout: keep the new version, or put the last good one back. Anyone may, and twice does no harm."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

import tenacity

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.cluster.errors import ApiError
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.serving import dependents
from airflow_provider_konduktor.serving.dependents import Packet, address_of
from airflow_provider_konduktor.serving.lookup import read
from airflow_provider_konduktor.serving.outcome import RolloutRef, Setback
from airflow_provider_konduktor.serving.record import Record, Rollout, Verdict, Version
from airflow_provider_konduktor.serving.state import DeploymentState

T = TypeVar("T")
# Each is a write that another writer won. Most often that is the controller, with a new status.
MAX_RACES = 40


async def racing(attempt: Callable[[], Awaitable[T]]) -> T:
    """`attempt` reads, and then writes under a precondition."""

    async def once() -> T:
        return await attempt()

    return await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.status == 409),
        stop=tenacity.stop_after_attempt(MAX_RACES),
        wait=tenacity.wait_random_exponential(multiplier=0.02, max=1),
        reraise=True,
    )(once)


async def as_it_is_now(client: Client, state: DeploymentState) -> Object:
    """The Deployment, if its record has not changed. Its status changes too often to start afresh for."""
    live = await client.find("Deployment", state.namespace, state.name)
    uid = state.deployment["metadata"]["uid"]
    if (
        not live
        or live["metadata"]["uid"] != uid
        or DeploymentState(live).record.annotation != state.record.annotation
    ):
        raise ApiError(f"The Deployment {state.name} keeps changing.", 409)
    return live


async def write_record(client: Client, live: Object, record: Record) -> Object:
    about = live["metadata"]
    patch = {"metadata": {"resourceVersion": about["resourceVersion"], "annotations": record.annotation}}
    return await client.patch("Deployment", about["namespace"], about["name"], patch)


async def converge(client: Client, state: DeploymentState, wanted: list[Object]) -> None:
    found = await dependents.find_all(
        client, state.namespace, {*state.record.objects, *map(address_of, wanted)}
    )
    # After those were read, so that a follower which stalls here cannot undo what a later run applies.
    await as_it_is_now(client, state)
    await dependents.converge(client, state.deployment, wanted, found)


async def keep(client: Client, ref: RolloutRef) -> None:
    """The Service and the autoscaler change only now, so a bad version never touches them."""

    async def attempt() -> None:
        state = await read(client, ref)
        if not (state and (new := _under_way(state, ref)) and state.rolled_out):
            return
        objects = set(new.objects)
        if packet := await dependents.read_packet(client, state.deployment, new):
            await converge(client, state, packet.others)
            objects = {each for each in objects if each[0] == "Secret"} | set(map(address_of, packet.others))
        verdict = Verdict(
            id=new.id,
            at=time.time(),
            revision=state.revision,
            metadata=new.metadata,
            timeout=new.terms.timeout,
        )
        record = state.record.ended(
            verdict, Version(id=new.id, metadata=new.metadata, objects=sorted(objects))
        )
        await write_record(client, await as_it_is_now(client, state), record)

    await racing(attempt)


async def give_up(client: Client, ref: RolloutRef, setback: Setback) -> Setback | None:
    """Returns `setback` with what became of the Deployment, or None if the rollout had ended already."""

    async def attempt() -> Setback | None:
        state = await read(client, ref)
        if not (state and (new := _under_way(state, ref))):
            return None
        packet, good = await dependents.read_packet(client, state.deployment, new), state.record.good
        if left := _why_left(state, new, packet):
            told = replace(setback, summary=f"{setback.summary} {left}")
            record = state.record.ended(_verdict(new, told), good, new)
            await write_record(client, await as_it_is_now(client, state), record)
            return told
        if packet and packet.before:
            return await _roll_back(client, state, new, packet, setback)
        await _remove_first(client, state)
        removed = "No version had served before it, so its Deployment is removed."
        return replace(setback, summary=f"{setback.summary} {removed}", rolled_back=True)

    return await racing(attempt)


async def tidy(client: Client, ref: RolloutRef) -> None:
    """What is left to do once the rollout's verdict is written, whoever wrote it."""

    async def attempt() -> None:
        if not (live := await client.find("Deployment", ref.namespace, ref.name)):
            return
        record = (state := DeploymentState(live)).record
        await dependents.delete_secrets(client, ref.namespace, record.trash)
        latest = record.verdicts[0] if record.verdicts and not record.new else None
        if latest and latest.id == ref.rollout and latest.rolled_back and record.good:
            packet = await dependents.read_packet(client, live, record.good)
            if packet or not record.good.id:
                await converge(client, state, packet.others if packet else [])

    await racing(attempt)


async def withdraw(client: Client, ref: RolloutRef, reason: str) -> Setback | None:
    """For a task that ends before its rollout has, or before it has even begun."""
    assert ref.rollout is not None
    client.trust_credentials()
    ended = await give_up(
        client, ref, Setback(f"The rollout of {ref.name} was ended, because {reason}.", "Cancelled")
    )
    await tidy(client, ref)
    await discard_unused(client, ref)
    return ended


async def discard_unused(client: Client, ref: RolloutRef) -> None:
    """What a rollout made, and no version needs."""

    async def attempt() -> None:
        if not (ref.rollout and (live := await client.find("Deployment", ref.namespace, ref.name))):
            return
        if (state := DeploymentState(live)).record.claimed_by == ref.rollout:
            await _remove_first(client, state)
        names = dependents.possible_secrets(ref.name, ref.rollout)
        unused = [name for name in names if ("Secret", name) not in state.record.objects]
        await dependents.delete_secrets(client, ref.namespace, unused)

    await racing(attempt)


def _under_way(state: DeploymentState, ref: RolloutRef) -> Rollout | None:
    new = state.record.under_way
    return new if new and new.id == ref.rollout and not state.is_leaving else None


def _why_left(state: DeploymentState, new: Rollout, packet: Packet | None) -> str | None:
    if state.was_edited:
        return "Something else has changed its pods' template, so it is left as it is."
    if not new.terms.rollback:
        return "It is left as it is, since rollback is off."
    if packet is None:
        return f"It cannot be rolled back: the Secret {dependents.packet_name(state.name, new.id)} has gone."
    return None


def _verdict(new: Rollout, told: Setback) -> Verdict:
    return Verdict(
        id=new.id, at=time.time(), failure=told.summary, reason=told.reason, rolled_back=told.rolled_back
    )


async def _roll_back(
    client: Client, state: DeploymentState, new: Rollout, packet: Packet, setback: Setback
) -> Setback:
    assert packet.before is not None
    before, good = packet.before, state.record.good or Version()
    others = {each for each in new.objects if each[0] != "Secret"}
    good = good.model_copy(update={"objects": sorted({*good.objects, *others})})
    serving = state.count("readyReplicas") - state.new_ready
    goes_on = "goes on serving" if serving > 0 else "serves again once its pods are ready"
    told = replace(
        setback,
        summary=f"{setback.summary} It is rolled back, and the version before {goes_on}.",
        rolled_back=True,
    )
    record = state.record.ended(_verdict(new, told), good)
    live = await as_it_is_now(client, state)
    spec = before["spec"] | ({} if packet.sets_count else {"replicas": live["spec"]["replicas"]})
    about = before["metadata"] | {"annotations": before["metadata"]["annotations"] | record.annotation}
    await dependents.apply_over(client, before | {"metadata": about, "spec": spec}, live)
    return told


async def _remove_first(client: Client, state: DeploymentState) -> None:
    """Its pods would hold GPUs for nothing. All that it owns goes with it."""
    live = await as_it_is_now(client, state)
    conditions = {key: live["metadata"][key] for key in ("uid", "resourceVersion")}
    path = await client.path("Deployment", state.namespace, state.name)
    try:
        await client.request("DELETE", path, {"preconditions": conditions, "propagationPolicy": "Background"})
    except ApiError as error:
        if error.status != 404:
            raise
