"""End a rollout: keep the new version, or put the last good one back. Anyone may, and twice does no harm."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import tenacity

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.serving import dependents, takeover
from airflow_provider_konduktor._core.serving.dependents import RollbackData, address_of
from airflow_provider_konduktor._core.serving.history import Rollout, RolloutHistory, RolloutResult, Version
from airflow_provider_konduktor._core.serving.lookup import read_state
from airflow_provider_konduktor._core.serving.outcome import RolloutFailure, RolloutRef
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError

T = TypeVar("T")
NOT_ROLLED_BACK = "was not rolled back, or not in full. The next run that deploys it will finish that."
# Each is a write that another writer won. Most often that is the controller, with a new status.
MAX_CONFLICTS = 40


async def retry_on_conflict(attempt: Callable[[], Awaitable[T]]) -> T:
    """`attempt` reads, and then writes under a precondition."""

    async def once() -> T:
        return await attempt()

    return await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, ApiError) and error.status == 409 and not error.retryable
        ),
        stop=tenacity.stop_after_attempt(MAX_CONFLICTS),
        wait=tenacity.wait_random_exponential(multiplier=0.02, max=1),
        reraise=True,
    )(once)


async def reread_deployment(client: Client, state: DeploymentState) -> Object:
    """The Deployment, if its record has not changed. Its status changes too often to start afresh for."""
    live = await client.find("Deployment", state.namespace, state.name)
    uid = state.deployment["metadata"]["uid"]
    if (
        not live
        or live["metadata"]["uid"] != uid
        or DeploymentState(live).history.annotation != state.history.annotation
    ):
        raise ApiError(f"The Deployment {state.name} keeps changing.", 409)
    return live


async def write_history(
    client: Client, live: Object, history: RolloutHistory, spec: Object | None = None
) -> Object:
    about = live["metadata"]
    patch = {"metadata": {"resourceVersion": about["resourceVersion"], "annotations": history.annotation}}
    return await client.patch("Deployment", about["namespace"], about["name"], patch | {"spec": spec or {}})


async def converge(client: Client, state: DeploymentState, wanted: list[Object], take_over: bool) -> None:
    found = await dependents.find_all(
        client, state.namespace, {*state.history.objects, *map(address_of, wanted)}
    )
    # After those were read, so that a follower which stalls here cannot undo what a later run applies.
    await reread_deployment(client, state)
    await dependents.converge(client, state.deployment, wanted, found, take_over)


async def converge_early(client: Client, ref: RolloutRef) -> None:
    """For a rollout that no one will be following when its pods are ready."""

    async def attempt() -> None:
        state = await read_state(client, ref)
        if not (state and (new := _in_progress(state, ref))):
            return
        if rollback := await dependents.read_rollback_data(client, state.deployment, new):
            await converge(client, state, rollback.others, new.terms.take_over)

    await retry_on_conflict(attempt)


async def promote(client: Client, ref: RolloutRef) -> bool:
    """If it has come to serve. The Service and the autoscaler change only now, so no bad version does it."""

    async def attempt() -> bool:
        state = await read_state(client, ref)
        if not (state and (new := _in_progress(state, ref)) and state.has_served) or state.was_edited:
            return False
        objects, spec = set(new.objects), {}
        if rollback := await dependents.read_rollback_data(client, state.deployment, new):
            await converge(client, state, rollback.others, new.terms.take_over)
            objects = {each for each in objects if each[0] == "Secret"} | set(
                map(address_of, rollback.others)
            )
            # The last version's autoscaler has had a hand in it until now.
            if rollback.count is not None and state.history.has_autoscaler:
                spec = {"replicas": rollback.count}
        verdict = RolloutResult(
            id=new.id,
            at=time.time(),
            revision=state.revision,
            metadata=new.metadata,
            timeout=new.terms.timeout,
        )
        history = state.history.ended(
            verdict, Version(id=new.id, metadata=new.metadata, objects=sorted(objects))
        )
        await write_history(client, await reread_deployment(client, state), history, spec)
        return True

    return await retry_on_conflict(attempt)


async def fail_rollout(client: Client, ref: RolloutRef, failure: RolloutFailure) -> RolloutFailure | None:
    """Returns `failure` with what became of the Deployment, or None if the rollout had ended already."""

    async def attempt() -> RolloutFailure | None:
        state = await read_state(client, ref)
        if not (state and (new := _in_progress(state, ref))):
            return None
        rollback, good = (
            await dependents.read_rollback_data(client, state.deployment, new),
            state.history.good,
        )
        if left := _why_left(state, new, rollback):
            told = replace(failure, summary=f"{failure.summary} {left}")
            history = state.history.ended(_verdict(new, told), good, new)
            await write_history(client, await reread_deployment(client, state), history)
            return told
        if rollback and rollback.before:
            return await _roll_back(client, state, new, rollback, failure)
        await _remove_first(client, state)
        removed = "No version had served before it, so its Deployment is removed."
        return replace(failure, summary=f"{failure.summary} {removed}", rolled_back=True)

    return await retry_on_conflict(attempt)


async def finalize(client: Client, ref: RolloutRef) -> None:
    """What is left to do once the rollout's verdict is written, whoever wrote it."""

    async def attempt() -> None:
        if not (state := await read_state(client, ref)):
            return
        history = state.history
        await delete_secrets_not_in_use(client, state, history.trash)
        latest = history.verdicts[0] if history.verdicts and not history.new else None
        if latest and latest.id == ref.rollout and latest.rolled_back and history.good:
            rollback = await dependents.read_rollback_data(client, state.deployment, history.good)
            if rollback or not history.good.id:
                # The rollout's failure is the one to report. The next run meets this one again.
                with suppress(SpecError):
                    await converge(client, state, rollback.others if rollback else [], take_over=False)

    await retry_on_conflict(attempt)


async def cancel(client: Client, ref: RolloutRef, reason: str) -> str | None:
    """For a task that ends before its rollout has a verdict, or has even begun. Says what became of it.

    Log that before `clean_up_after_cancel`, which takes more requests: SIGKILL may be near.
    """
    assert ref.rollout is not None
    client.trust_credentials()
    with suppress(SpecError):
        if await promote(client, ref):
            return f"The rollout of {ref.name} is kept, although {reason}: it had already come to serve."
    cancelled = RolloutFailure(f"The rollout of {ref.name} was ended, because {reason}.", "Cancelled")
    return ended.summary if (ended := await fail_rollout(client, ref, cancelled)) else None


async def clean_up_after_cancel(client: Client, ref: RolloutRef) -> None:
    """After `cancel`."""
    await finalize(client, ref)
    await delete_unused_objects(client, ref)


async def delete_unused_objects(client: Client, ref: RolloutRef) -> None:
    """What a rollout made, and no version needs."""

    async def attempt() -> None:
        if not (ref.rollout and (state := await read_state(client, ref))):
            return
        if state.history.claimed_by == ref.rollout:
            await _remove_first(client, state)
        names = dependents.possible_secrets(ref.name, ref.rollout)
        await delete_secrets_not_in_use(
            client, state, [name for name in names if ("Secret", name) not in state.history.objects]
        )

    await retry_on_conflict(attempt)


async def delete_secrets_not_in_use(client: Client, state: DeploymentState, secrets: list[str]) -> set[str]:
    """Returns those that are spared, for pods of a failed version that serve until others are ready."""
    spared = {name for stem in state.stems_in_use for name in dependents.secrets_of(stem) if name in secrets}
    await dependents.delete_secrets(client, state.namespace, (each for each in secrets if each not in spared))
    return spared


def _in_progress(state: DeploymentState, ref: RolloutRef) -> Rollout | None:
    new = state.history.in_progress
    return new if new and new.id == ref.rollout and not state.is_leaving else None


def _why_left(state: DeploymentState, new: Rollout, rollback: RollbackData | None) -> str | None:
    if state.was_edited:
        return "Something else has changed its pods' template, so it is left as it is."
    if not new.terms.rollback:
        return "It is left as it is, since rollback is off."
    if rollback is None:
        secret = dependents.rollback_secret_name(state.name, new.id)
        return f"It cannot be rolled back: the Secret {secret} has gone."
    return None


def _verdict(new: Rollout, told: RolloutFailure) -> RolloutResult:
    return RolloutResult(
        id=new.id, at=time.time(), failure=told.summary, reason=told.reason, rolled_back=told.rolled_back
    )


async def _roll_back(
    client: Client, state: DeploymentState, new: Rollout, rollback: RollbackData, failure: RolloutFailure
) -> RolloutFailure:
    assert rollback.before is not None
    before, good = rollback.before, state.history.good or Version()
    others = {each for each in new.objects if each[0] != "Secret"}
    good = good.model_copy(update={"objects": sorted({*good.objects, *others})})
    serving = state.count("readyReplicas") - state.new_ready
    goes_on = "goes on serving" if serving > 0 else "serves again once its pods are ready"
    told = replace(
        failure,
        summary=f"{failure.summary} It is rolled back, and the version before {goes_on}.",
        rolled_back=True,
    )
    history = state.history.ended(_verdict(new, told), good)
    live = await reread_deployment(client, state)
    spec = before["spec"] | ({"replicas": live["spec"]["replicas"]} if rollback.count is None else {})
    if _has_displaced(state):  # A surge back would wait for ever for the places that its pods hold.
        spec["strategy"] = live["spec"]["strategy"]
    about = before["metadata"] | {"annotations": before["metadata"]["annotations"] | history.annotation}
    await dependents.apply_over(client, before | {"metadata": about, "spec": spec}, live)
    await retry_on_conflict(lambda: takeover.give_fields_back(client, live, rollback.managers))
    return told


def _has_displaced(state: DeploymentState) -> bool:
    """Whether old pods may have had to go before new ones were ready."""
    old = sum(each["spec"]["replicas"] for each in state.replica_sets if each is not state.new_set)
    allowed = dig(state.deployment, "spec", "strategy", "rollingUpdate", "maxUnavailable") not in (0, "0%")
    return allowed and (old < state.replicas or not state.is_observed)


async def _remove_first(client: Client, state: DeploymentState) -> None:
    """Its pods would hold GPUs for nothing. All that it owns goes with it."""
    live = await reread_deployment(client, state)
    conditions = {key: live["metadata"][key] for key in ("uid", "resourceVersion")}
    path = await client.path("Deployment", state.namespace, state.name)
    try:
        await client.request("DELETE", path, {"preconditions": conditions, "propagationPolicy": "Background"})
    except ApiError as error:
        if error.status != 404:
            raise
