"""Check whether a rollout may start: the server is this DAG's, it is idle, and the new version is wanted."""

import time

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, Identity
from airflow_provider_konduktor._core.serving import dependents, lookup, takeover
from airflow_provider_konduktor._core.serving.history import RolloutHistory, Version
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.request import RolloutRequest, StartResult, StartStatus
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import RolloutFailed, SpecError


async def precheck(client: Client, request: RolloutRequest) -> StartResult | None:
    """Return why the rollout cannot start, so that the caller can find out before it uploads any file."""
    return await blocking_reason(client, await lookup.read_state(client, request.ref), request, None)


async def blocking_reason(
    client: Client, state: DeploymentState | None, request: RolloutRequest, fingerprint: str | None
) -> StartResult | None:
    """Return why the rollout must wait or be skipped. Raise if it can never start."""
    if waiting := await reason_to_wait(client, request.ref, state):
        if state and waiting.wait_for and waiting.wait_for.rollout:
            _check_owner(state, request)
        return waiting
    if state is None:
        return None
    _check_owner(state, request)
    history = state.history
    if request.promotes and not (history.open_canary and history.open_canary.id == request.promotes):
        return ended_canary(state.name, history, request.promotes)
    if request.expects and not (history.good and history.good.id == request.expects):
        return StartResult(
            StartStatus.UNCHANGED, f"Another run has changed {state.name}, so it is left as it is."
        )
    if note := _describe_rollback(state, request, fingerprint):
        return StartResult(StartStatus.SKIPPED, f"{state.name} is left as it is: {note}")
    is_better, note = comparison(state, request)
    return None if is_better else StartResult(StartStatus.SKIPPED, note)


async def reason_to_wait(
    client: Client, ref: RolloutRef, state: DeploymentState | None
) -> StartResult | None:
    if terminating := await lookup.terminating_objects(client, ref, state):
        note = f"{dependents.describe_terminating(terminating[0])} Waiting until it has gone."
        return StartResult(StartStatus.BLOCKED, note, RolloutRef(ref.name, ref.namespace))
    if state and (other := state.history.in_progress):
        note = f"A rollout of {state.name} by {other.terms.by} has not ended. Waiting for it."
        return StartResult(StartStatus.BLOCKED, note, RolloutRef(ref.name, ref.namespace, other.id))
    return None


def ended_canary(name: str, history: RolloutHistory, canary: str) -> StartResult:
    """Return the result of promoting a canary that is not open. Raise RolloutFailed if it was aborted."""
    if not (record := history.canary(canary)):
        raise RolloutFailed(f"{name} has no canary {canary} to promote.", "NoCanary")
    if record.state == "aborted":
        raise RolloutFailed(
            f"The canary of {name} cannot be promoted. It was aborted, because {record.cause}.", "Aborted"
        )
    if record.state == "unneeded":
        return StartResult(StartStatus.UNCHANGED, f"{name} needed no canary, so there is none to promote.")
    if record.made_by and any(version.made_by == record.made_by for version in history.rejected):
        return StartResult(StartStatus.SKIPPED, f"The canary of {name} was promoted, and then rolled back.")
    return StartResult(StartStatus.UNCHANGED, f"The canary of {name} has already been promoted.")


def comparison(state: DeploymentState, request: RolloutRequest) -> tuple[bool, str]:
    """Return whether `only_if_better` lets the version through, and a sentence for the log."""
    history, rule = state.history, request.comparison
    has_served = history.good or state.new_serves or not takeover.dag_of(state.deployment)
    if not (rule.goals and has_served):
        return True, ""
    if state.is_down(time.time()):
        return True, f"{state.name} has no ready pod, so the new version is not compared with it."
    # A version that was released after this run was due may not be the one that this run has measured.
    may_be_stale = state.new_serves or bool(history.good and history.good.serving_since > request.run_after)
    if not (to_beat := rule.scores_to_beat(state.metadata, may_be_stale)):
        raise SpecError(
            f"The serving version of {state.name} has no {' or '.join(rule.goals)} in its metadata, so "
            "only_if_better cannot compare, and nothing is deployed. Pass its score as compare_with, or run "
            "once without only_if_better."
        )
    is_better, figures = rule.compare(request.metadata, to_beat)
    lead = "The new version is better" if is_better else f"{state.name} is left as it is"
    return is_better, f"{lead}: {figures}."


def _describe_rollback(
    state: DeploymentState, request: RolloutRequest, fingerprint: str | None
) -> str | None:
    """Return why the version must not come back, if a user has rolled it back or aborted it."""
    if request.is_copy:
        return None
    canary = state.history.canary(request.earlier_try)
    if canary and canary.rolled_back_by and not request.was_cleared:
        return f"this task's canary was aborted, because {canary.cause}. Clear the task to start it again."
    if any(_is_same(version, request, fingerprint) for version in state.history.rejected):
        return (
            "this version was rolled back. To serve it again, trigger a new run, or give its revision to "
            "`airflow konduktor serve rollback --to`."
        )
    return None


def _is_same(rejected: Version, request: RolloutRequest, fingerprint: str | None) -> bool:
    """Return whether the request would bring back the rejected version.

    A run that is cleared from its start may have trained another model, which is not held back.
    """
    has_same_pods = fingerprint == rejected.fingerprint
    has_same_metadata = request.metadata == rejected.metadata
    if rejected.id == request.earlier_try or (rejected.made_by and rejected.made_by == request.made_by):
        return has_same_pods or not rejected.fingerprint or (has_same_metadata and bool(request.metadata))
    return has_same_pods and has_same_metadata and 0 < request.run_after < rejected.rolled_back_at


def _check_owner(state: DeploymentState, request: RolloutRequest) -> None:
    lead = f"The Deployment {state.namespace}/{state.name} exists, and"
    if state.stable_ref and not request.is_canary:
        raise SpecError(f"{lead} is the canary of {state.stable_ref.name}. Choose another name.")
    if request.is_canary and not state.stable_ref:
        raise SpecError(f"{lead} has the name that the canary needs. Rename one of the two servers.")
    if not request.policy.take_over and (owner := _describe_other_owner(state.deployment, request.identity)):
        raise SpecError(f"{lead} {owner}. {dependents.TAKE_OVER_HINT}")


def _describe_other_owner(deployment: Object, identity: Identity) -> str | None:
    installation = dig(deployment, "metadata", "labels", INSTALLATION_LABEL)
    if not (dag := takeover.dag_of(deployment)):
        return "was not made by this provider"
    if installation and identity.labels.get(INSTALLATION_LABEL, installation) != installation:
        return f"belongs to another Airflow, whose installation_id is {installation}"
    return None if dag == identity.origin.get("dag-id") else f"belongs to the DAG {dag}"
