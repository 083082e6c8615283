"""Build each kind of replacement: its message, and what the next JobSet counts and avoids."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from airflow_provider_konduktor._core.conversions import from_annotation
from airflow_provider_konduktor._core.jobs.status.fallback import Need, Why, lacks_nodes_since
from airflow_provider_konduktor._core.jobs.status.lost_pods import pods_lost_with, restarting_ranks
from airflow_provider_konduktor._core.jobs.status.node_failures import describe_bad_nodes
from airflow_provider_konduktor._core.jobs.status.outcome import FAILED
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.replacements import MAX_NAMED_NODES, Replacement
from airflow_provider_konduktor._core.jobs.status.state import PENDING, RUNNING, JobState
from airflow_provider_konduktor._core.jobs.status.wait_reasons import wait_reasons
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.avoided_nodes import AvoidedNodes
from airflow_provider_konduktor._core.manifests.identity import RESUMED_ANNOTATION
from airflow_provider_konduktor._core.manifests.shared_storage import claims_deleted_with
from airflow_provider_konduktor._core.timings import timings


def _is_gang(state: JobState) -> bool:
    """Return whether the job is of no use until all its pods have nodes."""
    if conventions.uses_entrypoint(state.jobset):
        return conventions.has_barrier(state.jobset)
    if state.predecessors and state.predecessors.replacement.is_gang:
        return True
    # A user's own JobSet may be able to run its pods a few at a time, unless it was seen to run them all.
    placed = {rank.number for rank in state.all_ranks if rank.node}
    return len(placed) >= state.size > 1 and (state.phase in (RUNNING, FAILED) or state.own_restarts > 0)


def _unchanged(state: JobState, cause: str, noticed_at: float) -> Replacement:
    """Return a replacement that uses up no attempt, and avoids the same bad nodes."""
    counted = state.jobset.get("status", {}).get("restartsCountTowardsMax", 0)
    avoided = replace(AvoidedNodes.of(state.jobset), lost=())
    attempt = state.restarts
    return Replacement(cause, noticed_at, attempt, attempt, counted, avoided=avoided, is_gang=_is_gang(state))


def _as_disruption(state: JobState, replacement: Replacement, attempt: int) -> Replacement:
    if state.items:  # Each item counts its own attempts.
        return replacement
    then = f"All ranks start again, as attempt {attempt + 1}. That does not use up max_restarts."
    return replace(replacement, cause=f"{replacement.cause} {then}", next_attempt=attempt)


def ended_with_their_nodes(state: JobState) -> list[Rank]:
    """Return the pods whose nodes rebooted or were removed, if Kubernetes counts that as a failure."""
    if not (pods := [rank for rank in restarting_ranks(state) if rank.ended_with_node]):
        return []
    # The failure policy of a task file already treats a reboot as a disruption.
    is_free = conventions.FIRST_ATTEMPT in dict(conventions.variables(state.jobset))
    counted = (
        rank
        for rank in pods
        if not (is_free and rank.main_terminated.get("exitCode") == conventions.REBOOT_CODE)
    )
    ended = [rank for rank in counted if state.phase == FAILED or state.groups[rank.group].fails_with_any_pod]
    return [] if claims_deleted_with(state.jobset) else ended


def for_lost_nodes(state: JobState, lost: Mapping[str, float]) -> Replacement:
    """Return the replacement for a job that has pods on these nodes.

    `lost` has when each loss was noticed.
    """
    cause = describe_loss(state, lost)
    replacement = _unchanged(state, cause, min(lost.values()))
    # The JobSet may have restarted already, because the loss made another of its Jobs fail.
    attempt = min(rank.attempt for rank in pods_lost_with(state, lost))
    counted = max(replacement.counted_restarts - (state.restarts - attempt), 0)
    replacement = _as_disruption(
        state, replace(replacement, counted_restarts=counted), max(attempt + 1, state.restarts)
    )
    return with_lost_nodes(state, replacement, lost)


def with_lost_nodes(state: JobState, replacement: Replacement, lost: Mapping[str, float]) -> Replacement:
    # Kubernetes taints a node when it marks its pods. Until then, the scheduler would choose it again.
    known = {rank.node for rank in state.all_ranks if rank.marked_lost_at or rank.ended_with_node}
    avoided = replace(replacement.avoided, lost=tuple(sorted({*replacement.avoided.lost, *lost} - known)))
    return replace(replacement, lost_nodes=tuple(sorted({*replacement.lost_nodes, *lost})), avoided=avoided)


def for_further_loss(state: JobState, replacement: Replacement, lost: Mapping[str, float]) -> Replacement:
    """Return `replacement`, for a job that has also lost these nodes while its pods were stopping."""
    cause = f"{replacement.cause} {describe_loss(state, lost)}"
    return with_lost_nodes(state, replace(replacement, cause=cause), lost)


def after_draining(state: JobState, replacement: Replacement) -> Replacement:
    """Return `replacement`, for a work queue whose running items may finish first."""
    running = (
        rank for rank in state.live_pods if rank.phase == RUNNING and rank.node not in replacement.lost_nodes
    )
    return replace(replacement, waits_for=tuple(rank.uid for rank in running))


def describe_loss(state: JobState, lost: Mapping[str, float]) -> str:
    sentences = []
    for node in sorted(lost)[:MAX_NAMED_NODES]:
        pods = pods_lost_with(state, [node])
        numbers = sorted({rank.number for rank in pods})
        ranks = f"{'ranks' if numbers[1:] else 'rank'} {', '.join(map(str, numbers))}"
        what = (
            "was rebooted or removed" if any(pod.ended_with_node for pod in pods) else "has stopped answering"
        )
        sentences.append(f"The node {node}, which ran {ranks}, {what}.")
    if len(lost) > MAX_NAMED_NODES:
        sentences.append(f"So have {len(lost) - MAX_NAMED_NODES} more nodes.")
    return " ".join(sentences)


def for_bad_nodes(state: JobState, bad: dict[str, str], now: float, stuck: str = "") -> Replacement:
    """Return the replacement that avoids these nodes. `stuck` says why a pod of this attempt cannot start."""
    replacement = _unchanged(state, f"{stuck} {describe_bad_nodes(bad)}".strip(), now)
    avoided = replace(replacement.avoided, bad=tuple(sorted({*replacement.avoided.bad, *bad})))
    replacement = replace(replacement, avoided=avoided)
    return _as_disruption(state, replacement, state.restarts + 1) if stuck else replacement


def for_entry(state: JobState, need: Need, index: int, now: float) -> Replacement:
    """Return the replacement that gives the job the entry with this index."""
    entries = replace(need.entries, current=index, since=now)
    cause = f"{need.cause} It goes on with {entries.entry}."
    # A job that waits for room, or for the pods on a lost node, already has a replacement.
    replacement = state.replacement or state.draining or _unchanged(state, cause, now)
    replacement = replace(replacement, cause=cause, not_before=0, tries_without_room=0, entries=entries)
    if need.why is not Why.OUT_OF_MEMORY:
        return replace(replacement, noticed_at=lacks_nodes_since(state) or now)
    replacement = replace(replacement, is_out_of_memory=True)
    if state.items:
        return after_draining(state, replacement)
    # The JobSet may have restarted already, and counted that.
    counted = max(replacement.counted_restarts - (state.restarts - need.attempt), 0)
    attempt = max(need.attempt + 1, state.restarts, replacement.next_attempt)
    return _as_disruption(state, replace(replacement, counted_restarts=counted), attempt)


def podless_until(state: JobState) -> float:
    """Return when to give up on a new JobSet that lacks pods, with no reason why but the names of its Jobs.

    An old Job may still have such a name, or the Job controller may mistake the new Job for the old.
    """
    is_starting = state.predecessors and state.phase == PENDING and not state.own_restarts
    if (
        not is_starting
        or len(state.ranks) >= state.expected_size
        or any(rank.has_ended for rank in state.ranks)
    ):
        return math.inf
    if any("already exists" not in reason.message for reason in wait_reasons(state)):
        return math.inf
    return max(state.created_at, state.suspend_changed_at) + timings.node_start_timeout


def for_no_pods(state: JobState) -> Replacement:
    assert state.predecessors
    cause = "Kubernetes has not created all the pods of the new JobSet, so the job gets another."
    counts = Counter(rank.group for rank in state.ranks)
    lacking = [
        name
        for name, group in state.groups.items()
        if counts[name] < group.pods_at_once and not group.depends_on
    ]
    # The entrypoint builds host names from the replicated job's name, and its one Job is never stuck.
    renames = () if conventions.uses_entrypoint(state.jobset) else tuple(lacking)
    return replace(_unchanged(state, cause, state.predecessors.replacement.noticed_at), renames=renames)


def unschedulable_after_restart(state: JobState) -> list[Rank]:
    """Return the pods that have no node, if the job is starting again and a replacement could help it."""
    avoided, earlier = AvoidedNodes.of(state.jobset), state.predecessors
    is_gang = conventions.has_barrier(state.jobset) or bool(earlier and earlier.replacement.is_gang)
    holds_nodes = any(rank.node and not rank.has_ended for rank in state.ranks)
    if state.items:
        can_help = bool(avoided.lost or avoided.bad) and not holds_nodes
    else:
        # A later stage of a user's own JobSet must not throw away the work of the earlier ones.
        is_starting = state.phase == PENDING and not any(rank.has_ended for rank in state.ranks)
        is_restart = bool(state.restarts or earlier or _resumed(state))
        can_help = is_starting and bool(
            avoided.lost or avoided.bad or (is_gang and holds_nodes and is_restart)
        )
    pending = (rank for rank in state.ranks if can_help and not (rank.node or rank.is_deleted))
    return [rank for rank in pending if condition(rank.item, "PodScheduled").get("reason") == "Unschedulable"]


def _resumed(state: JobState) -> Replacement | None:
    return from_annotation(Replacement, state.jobset, RESUMED_ANNOTATION)


def _replacement_before(state: JobState, pod: Rank) -> Replacement | None:
    """Return the replacement that has just led to this pod, if one has."""
    if (resumed := _resumed(state)) and pod.created_at < resumed.not_before + timings.longest_room_pause:
        return resumed
    return state.predecessors.replacement if state.predecessors and not state.own_restarts else None


def for_no_room(state: JobState, pod: Rank, now: float) -> Replacement | None:
    """Return the replacement for a job that has no node for `pod`, or None if it should go on waiting."""
    last = _replacement_before(state, pod)
    replacement = _unchanged(state, "", last.noticed_at if last else pod.created_at)
    avoided = replacement.avoided
    held = {rank.node for rank in state.ranks if rank.node and not rank.has_ended}
    # The scheduler checks resources after affinity and taints, so it counts only nodes that would do.
    message = condition(pod.item, "PodScheduled").get("message", "").partition(" preemption:")[0]
    full = max(map(int, re.findall(r"(\d+) Insufficient ", message)), default=0)
    may_get_room = full > len(held) and now < replacement.noticed_at + timings.good_node_timeout
    if avoided.bad and not may_get_room:
        cause = f"The job does not fit without {', '.join(avoided.bad)}, so it may run there after all."
        allowed = AvoidedNodes(last_resort=(*avoided.last_resort, *avoided.bad))
        return replace(replacement, cause=cause, avoided=allowed)
    if not (held and replacement.is_gang) and not AvoidedNodes.of(state.jobset).lost:
        return None
    tries = (last.tries_without_room if last else 0) + 1
    pause = min(timings.first_room_pause * 2 ** min(tries - 1, 10), timings.longest_room_pause)
    cause = f"There is no spare node for rank {pod.number}, so the job frees its other nodes and waits."
    cause += " It asks the scheduler again every few minutes, which uses up no restart."
    return replace(replacement, cause=cause, not_before=now + pause, tries_without_room=tries)
