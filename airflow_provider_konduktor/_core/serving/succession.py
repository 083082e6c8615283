"""Work out which versions a server keeps when one takes the place of another. This makes no request."""

from airflow_provider_konduktor._core.serving.history import (
    MAX_VERSIONS,
    ObjectKey,
    Rollout,
    RolloutHistory,
    Version,
)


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
        if source and source.released_at <= previous.released_at:
            history = history.with_rejected(previous, now)
            previous = previous.model_copy(update={"rolled_back_at": now})
        earlier.insert(0, previous.with_only_secrets)
    while len(earlier) >= MAX_VERSIONS:
        earlier.remove(next((each for each in reversed(earlier) if each.rolled_back_at), earlier[-1]))
    if canary := history.canary(new.promotes):
        history = history.with_canary(canary.model_copy(update={"state": "promoted"}))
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
    return max(older, key=lambda each: each.released_at, default=None)
