"""Finish a rollout: promote the new version, or restore the last good one.

The task that started a rollout may be gone, so any worker or trigger can finish it, and several may try at
once. Each step therefore reads the Deployment afresh, writes under its resourceVersion, and is idempotent.
"""

import time
from contextlib import suppress
from dataclasses import replace

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, ignore_status
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import ROLLOUT_ANNOTATION
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.serving import (
    acceptance,
    canary_traffic,
    dependents,
    takeover,
    temporary_strategy,
)
from airflow_provider_konduktor._core.serving.conflicts import retry_on_conflict
from airflow_provider_konduktor._core.serving.delete import remove_ended_canary
from airflow_provider_konduktor._core.serving.dependents import RollbackData, object_key, without_secrets
from airflow_provider_konduktor._core.serving.history import Rollout, RolloutHistory, RolloutResult, Version
from airflow_provider_konduktor._core.serving.lookup import read_state
from airflow_provider_konduktor._core.serving.outcome import RolloutFailure, RolloutRef
from airflow_provider_konduktor._core.serving.state import DeploymentState, template_digest
from airflow_provider_konduktor._core.serving.store import replace_history, reread_deployment, write_history
from airflow_provider_konduktor._core.serving.succession import with_promoted
from airflow_provider_konduktor._core.spec.deployment import CONFIG_MAP, ROUTE
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError

NOT_ROLLED_BACK = "was not rolled back, or not in full. The next run that deploys it will finish that."


@retry_on_conflict
async def record_template(client: Client, ref: RolloutRef) -> None:
    """Store a digest of a new rollout's pod template, so that a later edit by someone else can be detected.

    The template is read back from the cluster, because defaults and webhooks change what was applied.
    """
    if not (live := await client.find("Deployment", ref.namespace, ref.name)):
        return
    history = DeploymentState(live).history
    new = history.in_progress
    if new and new.id == ref.rollout and not new.template:
        new.template = template_digest(live)
        await write_history(client, live, history)


async def converge(client: Client, state: DeploymentState, desired: list[Object], take_over: bool) -> None:
    """Make the server's objects, other than its Deployment and Secrets, match `desired`."""
    keys = {*state.history.objects, *map(object_key, desired)}
    existing = await dependents.find_existing(client, state.namespace, keys)
    # The history is checked after those reads, so a monitor that stalls here cannot undo a later run's apply.
    await reread_deployment(client, state)
    if state.history.open_canary and not state.history.new:
        desired = canary_traffic.with_live_weights(desired, existing.get((ROUTE, state.name)))
    await dependents.converge(client, state.deployment, desired, existing, take_over)


@retry_on_conflict
async def converge_early(client: Client, ref: RolloutRef) -> None:
    """Apply the new Services and autoscaler at once, for a rollout that no monitor will follow."""
    state = await read_state(client, ref)
    if not (state and (new := _in_progress(state, ref))):
        return
    if rollback := await dependents.read_rollback_data(client, state.deployment, new):
        good = await dependents.read_rollback_data(client, state.deployment, state.history.good)
        # The old pods still need their ConfigMaps.
        in_use = {
            object_key(item): item for item in (good.others if good else ()) if item["kind"] == CONFIG_MAP
        }
        desired = in_use | {object_key(item): item for item in rollback.others}
        await converge(client, state, list(desired.values()), new.terms.take_over)


@retry_on_conflict
async def promote(client: Client, ref: RolloutRef) -> bool:
    """Make the new version the good one if it has served, and return whether this call did so.

    The Services and the autoscaler are updated only here, so that a bad version never changes them.
    Raises NotAccepted for as long as a gateway or KEDA has not accepted a change.
    """
    state = await read_state(client, ref)
    if not (state and (new := _in_progress(state, ref))) or not state.has_served or state.was_edited:
        return False
    objects, history = set(new.objects), state.history
    spec = {}
    if rollback := await dependents.read_rollback_data(client, state.deployment, new):
        good = await dependents.read_rollback_data(client, state.deployment, history.good)
        await converge(client, state, rollback.others, new.terms.take_over)
        # An object that has not changed is not this version's fault, and must not hold up a rollback.
        await acceptance.check(
            client, [item for item in rollback.others if not (good and item in good.others)]
        )
        await keep_for_rollback(client, state, history.good, rollback.before)
        objects -= without_secrets(objects)
        objects.update(map(object_key, rollback.others))
        spec = dict(rollback.after_watch)
        # The previous version's autoscaler ran until this point, and may have changed the count.
        if rollback.count is not None and (
            history.has_autoscaler or history.scaled_object or not rollback.count
        ):
            spec["replicas"] = rollback.count
    if route := await canary_traffic.add_weight(client, state):
        await acceptance.check(client, [route])
    now, has_same_pods = time.time(), new.replaces == template_digest(state.deployment)
    result = RolloutResult(
        id=new.id, at=now, revision=state.revision, metadata=new.metadata, timeout=new.terms.timeout
    )
    history = with_promoted(history, new, objects, state.revision, has_same_pods, now).after(result)
    await replace_history(client, state, history, **spec)
    return True


async def keep_for_rollback(
    client: Client, state: DeploymentState, version: Version | None, deployment: Object | None
) -> None:
    """Store with a version that is being replaced its last Deployment, with any fix that was made by hand."""
    data = await dependents.read_rollback_data(client, state.deployment, version)
    if version and version.id and data and deployment and not state.stable_ref:
        kept = merged(deployment, {"metadata": {"annotations": {ROLLOUT_ANNOTATION: None}}})
        patch = {"data": replace(data, release=[*data.others, kept]).data}
        with ignore_status(404):
            await client.patch(
                "Secret", state.namespace, dependents.rollback_secret_name(state.name, version.id), patch
            )


@retry_on_conflict
async def fail_rollout(client: Client, ref: RolloutRef, failure: RolloutFailure) -> RolloutFailure | None:
    """Record the failure, and roll back if that is possible and allowed.

    Returns `failure` with a sentence on what became of the Deployment, or None if the rollout had ended.
    """
    state = await read_state(client, ref)
    if not (state and (new := _in_progress(state, ref))):
        return None
    rollback = await dependents.read_rollback_data(client, state.deployment, new)
    if stable := state.stable_ref:
        await canary_traffic.abort(client, stable, new.id, f"its rollout failed ({failure.reason})")
        await canary_traffic.remove_weight(client, stable)
    if reason := _reason_not_to_roll_back(state, new, rollback):
        failure = replace(failure, summary=f"{failure.summary} {reason}")
        history = state.history.after(_failed_result(new, failure), new=new)
        await replace_history(client, state, history)
        return failure
    if rollback and rollback.before:
        history = state.history
        # A promotion that was only cut short may be tried again, and keeps its canary until then.
        if new.promotes and failure.reason not in ("Cancelled", "Timeout"):
            history = history.with_canary_aborted(f"its promotion failed ({failure.reason})")
        return await roll_back(client, state, history, rollback, failure)
    await _delete_first_version(client, state)
    removed = "No version had served before it, so its Deployment is removed."
    if stable:
        removed = f"The canary is removed, and {stable.name} goes on serving."
    return replace(failure, summary=f"{failure.summary} {removed}", rolled_back=True)


@retry_on_conflict
async def finalize(client: Client, ref: RolloutRef) -> None:
    """Clean up once the rollout has a result, whichever run wrote it.

    This deletes the Secrets that no version needs, and removes a temporary strategy. After a rollback, it
    also restores the good version's Services and autoscaler. After a promotion, it deletes the canary.
    """
    if not (state := await read_state(client, ref)):
        return
    history = state.history
    await delete_secrets_not_in_use(client, state, history.trash)
    if not history.new and temporary_strategy.is_set(state):
        await temporary_strategy.remove(client, state)
    if history.canaries:
        await remove_ended_canary(client, ref)
    latest = history.verdicts[0] if history.verdicts and not history.new else None
    if latest and latest.id == ref.rollout and latest.rolled_back and history.good:
        rollback = await dependents.read_rollback_data(client, state.deployment, history.good)
        if rollback or not history.good.id:
            # The task must report the rollout's failure. The next run will meet this error again.
            with suppress(SpecError):
                await converge(client, state, rollback.others if rollback else [], take_over=False)


async def cancel(client: Client, ref: RolloutRef, reason: str) -> str | None:
    """End the rollout of a task that is ending, and return a sentence for the log if it was in progress.

    SIGKILL may be near, so log the sentence before calling `clean_up_after_cancel`, which is slower.
    """
    assert ref.rollout is not None
    client.trust_credentials()
    with suppress(SpecError):
        if await promote(client, ref):
            return f"The rollout of {ref.name} is kept, although {reason}: its pods were already serving."
    cancelled = RolloutFailure(f"The rollout of {ref.name} was ended, because {reason}.", "Cancelled")
    failure = await fail_rollout(client, ref, cancelled)
    return failure.summary if failure else None


async def clean_up_after_cancel(client: Client, ref: RolloutRef) -> None:
    """Delete what a cancelled rollout has left, even if it never started."""
    await finalize(client, ref)
    await delete_unused_objects(client, ref)


@retry_on_conflict
async def delete_unused_objects(client: Client, ref: RolloutRef) -> None:
    """Delete the placeholder and the Secrets that a rollout created, unless a version needs them."""
    if not (ref.rollout and (state := await read_state(client, ref))):
        return
    if state.history.claimed_by == ref.rollout:
        await _delete_first_version(client, state)
    unused = sorted({*dependents.possible_secrets(ref.name, ref.rollout)} - state.history.secrets)
    await delete_secrets_not_in_use(client, state, unused)


async def delete_secrets_not_in_use(client: Client, state: DeploymentState, secrets: list[str]) -> set[str]:
    """Delete the Secrets, except those that a serving pod uses, and return the names of the exceptions.

    The ready pods of a failed version go on serving until the restored ones are ready.
    """
    in_use = {name for stem in state.stems_in_use for name in dependents.secrets_with_stem(stem)}
    await dependents.delete_secrets(client, state.namespace, (name for name in secrets if name not in in_use))
    return in_use.intersection(secrets)


def _in_progress(state: DeploymentState, ref: RolloutRef) -> Rollout | None:
    """Return the rollout that `ref` names, if it is in progress and the Deployment is not being deleted."""
    new = state.history.in_progress
    return new if new and new.id == ref.rollout and not state.is_terminating else None


def _reason_not_to_roll_back(state: DeploymentState, new: Rollout, data: RollbackData | None) -> str | None:
    if state.was_edited:
        return "Something else has changed its pods' template, so it is left as it is."
    if not new.terms.rollback:
        return "It is left as it is, since rollback is off."
    if data is None:
        secret = dependents.rollback_secret_name(state.name, new.id)
        return f"It cannot be rolled back: the Secret {secret} has gone."
    return None


def _failed_result(new: Rollout, failure: RolloutFailure) -> RolloutResult:
    return RolloutResult(
        id=new.id,
        at=time.time(),
        failure=failure.summary,
        reason=failure.reason,
        rolled_back=failure.rolled_back,
    )


async def roll_back(
    client: Client,
    state: DeploymentState,
    history: RolloutHistory,
    rollback: RollbackData,
    failure: RolloutFailure,
) -> RolloutFailure:
    """Apply the stored copy of the Deployment, together with `history` and a record of the failure."""
    assert rollback.before is not None
    assert history.new is not None
    new = history.new
    before, good = rollback.before, state.history.good or Version()
    # The failed version's Services stay listed, so that `finalize` finds and deletes any that it added.
    good = good.model_copy(update={"objects": sorted({*good.objects, *without_secrets(new.objects)})})
    has_old_pods = state.count("readyReplicas") > state.new_ready
    serves = "goes on serving" if has_old_pods else "serves again once its pods are ready"
    summary = f"{failure.summary} It is rolled back, and the previous version {serves}."
    failure = replace(failure, summary=summary, rolled_back=True)
    history = history.after(_failed_result(new, failure), good=good)
    live = await reread_deployment(client, state)
    spec = before["spec"] | ({"replicas": live["spec"]["replicas"]} if rollback.count is None else {})
    # If failed pods have taken the old pods' resources, a rollback by surge would wait for those forever.
    if _may_have_displaced_old_pods(state):
        spec["strategy"] = live["spec"]["strategy"]
    metadata = before["metadata"] | {"annotations": before["metadata"]["annotations"] | history.annotation}
    await dependents.apply_over(client, before | {"metadata": metadata, "spec": spec}, live)
    await takeover.restore_managers(client, live, rollback.managers)
    return failure


def _may_have_displaced_old_pods(state: DeploymentState) -> bool:
    """Return whether old pods may have been deleted before new ones were ready."""
    old = sum(item["spec"]["replicas"] for item in state.replica_sets if item is not state.new_set)
    allowed = dig(state.deployment, "spec", "strategy", "rollingUpdate", "maxUnavailable") not in (0, "0%")
    return allowed and (old < state.replicas or not state.is_observed)


async def _delete_first_version(client: Client, state: DeploymentState) -> None:
    """Delete a Deployment that never served, and all that it owns, so that its pods do not hold GPUs."""
    live = await reread_deployment(client, state)
    conditions = {key: live["metadata"][key] for key in ("uid", "resourceVersion")}
    path = await client.path("Deployment", state.namespace, state.name)
    try:
        await client.request("DELETE", path, {"preconditions": conditions, "propagationPolicy": "Background"})
    except ApiError as error:
        if error.status != 404:
            raise
