"""Go back on a user's request: abort a canary, end a rollout, or roll out an earlier version.

The history records which task has undone what, so that a retry or a Clear does not go back a second time.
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
from airflow_provider_konduktor._core.serving.delete import remove_ended_canary
from airflow_provider_konduktor._core.serving.history import (
    Canary,
    DagRun,
    Rollout,
    RolloutHistory,
    RolloutPolicy,
    Version,
)
from airflow_provider_konduktor._core.serving.outcome import RolloutFailure, RolloutRef
from airflow_provider_konduktor._core.serving.request import RolloutRequest, StartResult, StartStatus
from airflow_provider_konduktor._core.serving.start import start_rollout
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.serving.succession import previous_good, with_release_facts
from airflow_provider_konduktor.exceptions import SpecError


@dataclass(frozen=True)
class Scope:
    """Limits what a rollback may undo.

    Attributes:
        task: The `RolloutPolicy.by` of a task instance, which undoes only one release.
        run: The DAG run that must have made the release.
        canary_only: Whether only a canary that has not been promoted counts.
    """

    task: str | None = None
    run: DagRun | None = None
    canary_only: bool = False


@dataclass(frozen=True)
class Choice:
    """What a rollback undoes. A canary that has just been promoted is undone only if `follows_promotion`."""

    kind: Literal["canary", "version"]
    id: str
    follows_promotion: bool = True


async def choose(client: Client, ref: RolloutRef, scope: Scope) -> Choice | None:
    """Return the latest release within the scope, or the one that the task has already undone."""
    if not (state := await lookup.read_state(client, ref)) and (scope.canary_only or scope.run):
        return None
    history = _ours(state, ref).history
    releases: list[Canary | Version] = [*history.canaries, *history.rejected]
    undone = [each for each in releases if each.rolled_back_by == scope.task]
    last_undone = max(undone, key=lambda each: each.rolled_back_at, default=None)
    release = last_undone
    # A task undoes only one release, unless its own run has released again after a Clear.
    if scope.run or not last_undone:
        since = last_undone.rolled_back_at if last_undone else 0
        canary = await _canary_to_abort(client, ref, history)
        if canary and scope.run in (None, canary.made_by):
            release = canary
        elif not scope.canary_only:
            release = _version_to_undo(history, scope.run, since) or last_undone
    if not (release and release.id):
        return None
    return Choice("canary" if isinstance(release, Canary) else "version", release.id, not scope.canary_only)


async def _canary_to_abort(client: Client, ref: RolloutRef, history: RolloutHistory) -> Canary | None:
    """Return the open canary, or one whose abort was cut off before its Deployment was deleted."""
    if history.open_canary or not (live := await lookup.find_canary(client, ref)):
        return history.open_canary
    version = DeploymentState(live).history.good
    record = history.canary(version.id if version else None)
    return record if record and record.rolled_back_by else None


def _version_to_undo(history: RolloutHistory, run: DagRun | None, since: float) -> Version | None:
    """Return the latest version, unless it is older than `since` or another run than `run` made it."""
    # A rollback that is in progress is waited for, and is not undone by a second one.
    version = history.new if history.new and not history.new.restores else history.good
    if not (version and version.id and run in (None, version.made_by)):
        return None
    began = version.started_at if isinstance(version, Rollout) else version.released_at
    return version if began >= since else None


async def start_rollback(
    client: Client, ref: RolloutRef, token: str, policy: RolloutPolicy, choice: Choice | None, to: int | None
) -> StartResult:
    """Undo `choice` if it is still the latest release, or else go to the revision `to`."""
    if choice is None and to is None:
        await remove_ended_canary(client, ref)
        return _done(f"{ref.name} has nothing for this rollback to undo.")
    await _finish_served_rollout(client, ref)
    if choice is None:
        assert to is not None
        return await _go_to(client, ref, token, policy, to)
    version = choice.id
    if choice.kind == "canary":
        if not (promoted := await _abort_canary(client, ref, policy.by, choice.id)):
            return _done(f"The canary of {ref.name} is aborted, and the stable version gets all requests.")
        if not choice.follows_promotion:
            return _done(f"The canary of {ref.name} has been promoted, so there is none to abort.")
        version = promoted
    if note := await _end_rollout(client, replace(ref, rollout=version), policy.by):
        return _done(note)
    state = _ours(await lookup.read_state(client, ref), ref)
    if not (state.history.good and state.history.good.id == version):
        return _done(f"The version of {ref.name} that was to be rolled back no longer serves.")
    if not (target := previous_good(state.history)):
        raise SpecError(
            f"{ref.name} has no earlier good version to go back to. {_describe_revisions(state.history)}"
        )
    return await _restore(client, state, token, policy, target, expects=version)


async def _finish_served_rollout(client: Client, ref: RolloutRef) -> None:
    """Promote a version that has served with nobody following it.

    Its predecessor's pods are gone, so going back has to be a rollout that is followed.
    """
    if new := (await lookup.read_history(client, ref)).in_progress:
        with suppress(SpecError):
            if await finish.promote(client, rollout := replace(ref, rollout=new.id)):
                await finish.finalize(client, rollout)


async def _abort_canary(client: Client, ref: RolloutRef, by: str, canary: str) -> str | None:
    """Abort the canary and its promotion. If it is too late for that, return the id of the promotion."""
    await canary_traffic.abort(client, ref, canary, f"{by} rolled it back", by)
    await remove_ended_canary(client, ref)
    # No promotion can start after the abort, so this finds any that had.
    history = await lookup.read_history(client, ref)
    if history.new and history.new.promotes == canary:
        await _end_rollout(client, replace(ref, rollout=history.new.id), by)
    record = (await lookup.read_history(client, ref)).canary(canary)
    return record.promoted_as if record else None


async def _go_to(client: Client, ref: RolloutRef, token: str, policy: RolloutPolicy, to: int) -> StartResult:
    state = _ours(await lookup.read_state(client, ref), ref)
    history = state.history
    if not (target := next((each for each in _kept_versions(history) if to in each.revisions), None)):
        raise SpecError(f"{ref.name} has no revision {to}. {_describe_revisions(history)}")
    if history.open_canary:
        await _abort_canary(client, ref, policy.by, history.open_canary.id)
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
            state.history
            if new.promotes or new.restores
            else state.history.with_rejected(new, time.time(), by)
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


def _kept_versions(history: RolloutHistory) -> list[Version]:
    return list(filter(None, (with_release_facts(history), *history.earlier)))


def _describe_revisions(history: RolloutHistory) -> str:
    numbers = sorted(each.revisions[-1] for each in _kept_versions(history) if each.revisions)
    return f"The revisions that it keeps are: {', '.join(map(str, numbers)) or 'none'}."


def _done(note: str) -> StartResult:
    return StartResult(StartStatus.UNCHANGED, note)
