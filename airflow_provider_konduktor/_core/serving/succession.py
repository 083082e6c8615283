"""Work out a server's next history when a rollout starts or is promoted. This makes no request."""

import time

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.serving import dependents
from airflow_provider_konduktor._core.serving.dependents import RollbackData
from airflow_provider_konduktor._core.serving.history import (
    MAX_VERSIONS,
    ObjectKey,
    Rollout,
    RolloutHistory,
    Version,
)
from airflow_provider_konduktor._core.serving.request import RolloutRequest
from airflow_provider_konduktor._core.serving.state import DeploymentState, snapshot, template_digest


def with_promoted(
    history: RolloutHistory,
    new: Rollout,
    objects: set[ObjectKey],
    revision: int | None,
    has_same_pods: bool,
    now: float,
) -> RolloutHistory:
    """Return the history with `new` as the good version. `new` itself is left for the caller to clear."""
    previous = with_release_facts(history)
    source = next((each for each in history.earlier if each.id == new.restores), None)
    # A change that starts no pod makes no new version, or a daily one would push the real versions out.
    same = source or (previous if has_same_pods and previous and previous.id else None)
    revisions = [*(same.revisions if same else ()), *filter(None, [revision])]
    good = Version(
        id=new.id,
        metadata=new.metadata,
        objects=sorted(objects),
        made_by=same.made_by if same else new.made_by,
        fingerprint=new.fingerprint,
        revisions=list(dict.fromkeys(revisions))[-MAX_VERSIONS:],
        released_at=same.released_at if same else now,
        serving_since=same.serving_since if same and not source else now,
    )
    earlier = [each for each in history.earlier if each is not source]
    if previous and previous.id and previous is not same:
        earlier.insert(0, previous.with_only_secrets)
    # A rollback rejects the version that it leaves, and any that it passes over.
    for index, each in reversed(list(enumerate(earlier))):
        if source and previous and source.released_at <= each.released_at <= previous.released_at:
            history = history.with_rejected(each, now, new.terms.by)
            earlier[index] = each.model_copy(update={"rolled_back_at": now})
    while len(earlier) >= MAX_VERSIONS:
        earlier.remove(next((each for each in reversed(earlier) if each.rolled_back_at), earlier[-1]))
    if canary := history.canary(new.promotes):
        history = history.with_canary(canary.model_copy(update={"state": "promoted", "promoted_as": new.id}))
    rejected = [each for each in history.rejected if not (source and each.id == source.id)]
    return history.changed(good=good, earlier=earlier, rejected=rejected)


def with_release_facts(history: RolloutHistory) -> Version | None:
    """Return the good version. Format 1 has its revision and its time only in the rollout's result."""
    good = history.good
    if good and not good.revisions and (result := history.result_of(good.id)) and result.revision:
        return good.model_copy(update={"revisions": [result.revision], "released_at": result.at})
    return good


def previous_good(history: RolloutHistory) -> Version | None:
    """Return the version that a rollback goes to by default."""
    limit = history.good.released_at if history.good else 0
    older = (each for each in history.earlier if each.released_at <= limit and not each.rolled_back_at)
    return next(older, None)


def with_last_good(
    state: DeploymentState, unfinished: RollbackData | None
) -> tuple[RolloutHistory, Object | None]:
    """Return the history with the last good version as `good`, and the Deployment to roll back to.

    A version that failed and was not rolled back may have recovered, and then counts as good.
    """
    history = state.history.model_copy(update={"trash": []})
    if history.claimed_by:
        return history, None
    history.good = with_release_facts(history)
    if history.new and unfinished and not (state.rolled_out or state.new_serves):
        before = unfinished.before
    else:
        before = snapshot(state.deployment)
        before["spec"] = before["spec"] | (unfinished.after_watch if unfinished else {})
        history.good = history.good or Version()
    objects = history.objects
    if history.new and state.new_serves:
        objects = {*history.new.objects, *dependents.without_secrets(objects)}
        history = with_promoted(history, history.new, objects, state.revision, False, time.time())
    history.good = history.good and history.good.model_copy(update={"objects": sorted(objects)})
    return history, before


def with_started(
    request: RolloutRequest,
    fingerprint: str,
    history: RolloutHistory,
    before: Object | None,
    objects: set[ObjectKey],
    now: float,
) -> RolloutHistory:
    """Return the history with the request's rollout in progress."""
    assert request.ref.rollout is not None
    # With no good version to list them, the objects of a failed first version would be forgotten.
    leftovers = set() if history.good else dependents.without_secrets(history.objects)
    new = Rollout(
        id=request.ref.rollout,
        metadata=request.metadata,
        objects=sorted(objects | leftovers),
        made_by=request.made_by,
        fingerprint=fingerprint,
        terms=request.policy.model_copy(
            update={"needs_pod": request.is_followed and bool(history.scaled_object)}
        ),
        started_at=now,
        replaces=template_digest(before) if before else None,
        restores=request.restores,
        promotes=request.promotes,
    )
    if not request.promotes:
        history = history.with_canary_aborted(f"{request.policy.by} deployed another version")
    abandoned = (each for each in history.preparing if each != new.id)
    unused = (name for each in abandoned for name in dependents.possible_secrets(request.ref.name, each))
    return history.changed(new=new, claimed_by=None, preparing=[], trash=[*history.trash, *unused])
