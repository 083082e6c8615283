"""Go back on a user's request: abort a canary, end a rollout, or roll out an earlier version.

Choosing and acting are separate steps. A task stores its choice in between, so that a retry or a Clear cannot
go back a second time.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.plan.server import rollout_id
from airflow_provider_konduktor._core.serving import (
    canary_traffic,
    dependents,
    finish,
    lookup,
    stored_version,
    takeover,
)
from airflow_provider_konduktor._core.serving.conflicts import retry_on_conflict
from airflow_provider_konduktor._core.serving.delete import find_canary, remove_ended_canary
from airflow_provider_konduktor._core.serving.history import DagRun, RolloutHistory, RolloutPolicy, Version
from airflow_provider_konduktor._core.serving.outcome import RolloutFailure, RolloutRef
from airflow_provider_konduktor._core.serving.request import RolloutRequest, StartResult, StartStatus
from airflow_provider_konduktor._core.serving.start import start_rollout
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.serving.succession import previous_good, with_release_facts
from airflow_provider_konduktor.exceptions import SpecError


@dataclass(frozen=True)
class Choice:
    """What a rollback undoes, and its id. A task stores these fields."""

    kind: Literal["canary", "version"]
    id: str


async def choose(client: Client, ref: RolloutRef, run: DagRun | None, canary_only: bool) -> Choice | None:
    """Return the latest release of the server. With `run`, only a release of that run counts."""
    if not (state := await lookup.read_state(client, ref)) and (canary_only or run):
        return None
    history = _ours(state, ref).history
    canary = history.open_canary
    if not canary and (live := await find_canary(client, ref)):  # An abort may have been cut off.
        own = DeploymentState(live).history.good
        canary = next(
            (each for each in history.canaries if own and each.id == own.id and each.is_by_user), None
        )
    if canary and run in (None, canary.made_by):
        return Choice("canary", canary.id)
    # A rollback that is in progress is waited for, and is not undone by a second one.
    version = history.new if history.new and not history.new.restores else history.good
    if canary_only or not (version and version.id) or run not in (None, version.made_by):
        return None
    return Choice("version", version.id)


async def start_rollback(
    client: Client, ref: RolloutRef, token: str, policy: RolloutPolicy, choice: Choice | None, to: int | None
) -> StartResult:
    """Undo `choice` if it is still the latest release, or else go to the revision `to`."""
    if to is not None:
        return await _go_to(client, ref, token, policy, to)
    if choice is None:
        await remove_ended_canary(client, ref)
        return _done(f"{ref.name} has nothing for this rollback to undo.")
    if choice.kind == "canary":
        return await _abort_canary(client, ref, policy, choice.id)
    if note := await _end_rollout(client, replace(ref, rollout=choice.id), policy.by):
        return _done(note)
    state = _ours(await lookup.read_state(client, ref), ref)
    if not (state.history.good and state.history.good.id == choice.id):
        return _done(f"The version of {ref.name} that was to be rolled back no longer serves.")
    if not (target := previous_good(state.history)):
        raise SpecError(
            f"{ref.name} has no earlier good version to go back to. {_describe_revisions(state.history)}"
        )
    return await _restore(client, state, token, policy, target, expects=choice.id)


async def _abort_canary(client: Client, ref: RolloutRef, policy: RolloutPolicy, canary: str) -> StartResult:
    history = await lookup.read_history(client, ref)
    if history.in_progress and history.in_progress.promotes == canary:
        with suppress(SpecError):  # A promotion whose pods all serve is finished, as a cancelled task's is.
            await finish.promote(client, promotion := replace(ref, rollout=history.in_progress.id))
            await finish.finalize(client, promotion)
    await canary_traffic.abort(client, ref, canary, f"{policy.by} rolled it back", is_by_user=True)
    await remove_ended_canary(client, ref)
    # No promotion can start after the abort, so this finds any that had.
    history = await lookup.read_history(client, ref)
    if history.new and history.new.promotes == canary:
        await _end_rollout(client, replace(ref, rollout=history.new.id), policy.by)
    record = (await lookup.read_history(client, ref)).canary(canary)
    if record and record.state == "promoted":
        return _done(f"The canary of {ref.name} has been promoted, so there is none to abort.")
    return _done(f"The canary of {ref.name} is aborted, and the stable version gets all requests.")


async def _go_to(client: Client, ref: RolloutRef, token: str, policy: RolloutPolicy, to: int) -> StartResult:
    state = _ours(await lookup.read_state(client, ref), ref)
    history = state.history
    versions = filter(None, (with_release_facts(history), *history.earlier))
    if not (target := next((each for each in versions if to in each.revisions), None)):
        raise SpecError(f"{ref.name} has no revision {to}. {_describe_revisions(history)}")
    if history.open_canary:
        await canary_traffic.abort(client, ref, history.open_canary.id, f"{policy.by} rolled it back", True)
        await remove_ended_canary(client, ref)
    if history.new and history.new.restores != target.id and history.good:
        await _end_rollout(client, replace(ref, rollout=history.new.id), policy.by)
    if history.good and target.id == history.good.id:
        return _done(f"Revision {to} of {ref.name} is the one that serves.")
    return await _restore(
        client, _ours(await lookup.read_state(client, ref), ref), token, policy, target, None
    )


async def _end_rollout(client: Client, ref: RolloutRef, by: str) -> str | None:
    """Restore the good version in place of one that was not promoted, and return a sentence if it did."""

    @retry_on_conflict
    async def attempt() -> str | None:
        state = await lookup.read_state(client, ref)
        if not (state and (new := state.history.new) and new.id == ref.rollout):
            return None
        data = await dependents.read_rollback_data(client, state.deployment, new)
        if not (data and data.before):
            raise SpecError(f"{ref.name} has no earlier good version to go back to.")
        # A canary's run may start it again, which needs a Clear and another approval.
        history = (
            state.history if new.promotes or new.restores else state.history.with_rejected(new, time.time())
        )
        failure = RolloutFailure(f"The rollout of {ref.name} was ended by {by}.", "Aborted")
        return (await finish.roll_back(client, state, history, data, failure)).summary

    note = await attempt()
    await finish.finalize(client, ref)
    return note


async def _restore(
    client: Client,
    state: DeploymentState,
    token: str,
    policy: RolloutPolicy,
    target: Version,
    expects: str | None,
) -> StartResult:
    identity = stored_version.identity_of_owner(state, state.name, token)
    desired = await stored_version.read_version(client, state, target, identity)
    # The current strategy is the one that is known to fit the room that the cluster has now.
    desired = stored_version.with_strategy(desired, state.deployment["spec"]["strategy"])
    ref = RolloutRef(state.name, state.namespace, rollout_id(token))
    request = RolloutRequest(ref, identity, policy, target.metadata, restores=target.id, expects=expects)
    result = await start_rollout(client, request, desired)
    if result.status is not StartStatus.STARTED:
        return result
    revision = f"revision {target.revisions[-1]}" if target.revisions else "the previous version"
    return replace(result, note=f"Going back to {revision} of {state.name}.")


def _ours(state: DeploymentState | None, ref: RolloutRef) -> DeploymentState:
    if state is None:
        raise NotFound(f"There is no Deployment {ref.namespace}/{ref.name}.")
    if not takeover.dag_of(state.deployment):
        raise SpecError(f"The Deployment {ref.namespace}/{ref.name} was not made by this provider.")
    if state.stable_ref:
        raise SpecError(f"{ref.name} is a canary. To abort it, roll back {state.stable_ref.name}.")
    return state


def _describe_revisions(history: RolloutHistory) -> str:
    versions = filter(None, (with_release_facts(history), *history.earlier))
    numbers = sorted(each.revisions[-1] for each in versions if each.revisions)
    return f"The revisions that it keeps are: {', '.join(map(str, numbers)) or 'none'}."


def _done(note: str) -> StartResult:
    return StartResult(StartStatus.UNCHANGED, note)
