"""When to give up on a job that the cluster would not end by itself.

Times come from the cluster's own timestamps, so that a restart of Airflow neither resets nor trips them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.status.failure import out_of_time
from airflow_provider_konduktor._core.jobs.status.outcome import Failure
from airflow_provider_konduktor._core.jobs.status.state import PENDING, SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.wait_reasons import describe_wait, wait_reasons
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.pods.wait_reasons import WaitCode
from airflow_provider_konduktor._core.timings import timings

MAX_DISK_EVICTIONS = 2


@dataclass(frozen=True)
class Timeouts:
    """Seconds, or None for no limit."""

    queue: float | None = None
    startup: float | None = None


@dataclass(frozen=True)
class Deadline:
    at: float
    failure: Failure


def next_deadline(state: JobState, timeouts: Timeouts, now: float, seen: FirstSeen) -> Deadline | None:
    found = (
        *_of_kueue(state, now, seen),
        *_of_restarts(state),
        *_of_time_limit(state, now),
        *_of_start(state, timeouts, now, seen),
    )
    return min(found, key=lambda deadline: deadline.at, default=None)


def _of_kueue(state: JobState, now: float, seen: FirstSeen) -> Iterator[Deadline]:
    """Kueue only suspends a job that it has given up on, and then nothing would ever end it."""
    workload = state.workload if state.phase == SUSPENDED else None
    hopeless_since = seen.since("hopeless", bool(workload and workload.can_never_fit), now)
    if not workload:
        return
    name, reason = state.ref.name, workload.deactivation_by_kueue.get("reason")
    if reason and reason.endswith("MaximumExecutionTimeExceeded"):
        yield Deadline(0, out_of_time(state, workload.item["spec"].get("maximumExecutionTimeSeconds")))
    elif reason:
        text = f"Kueue has given up on {name} ({reason}): {workload.deactivation_by_kueue['message']}"
        yield Deadline(0, Failure("StartupError", text))
    elif hopeless_since:
        is_new = hopeless_since < workload.created_at + timings.new_workload_age
        text = f"{name} can never start in the queue {workload.queue}: {workload.refusal}"
        yield Deadline(
            hopeless_since + (timings.kueue_reaction if is_new else timings.queue_change_timeout),
            Failure("StartupError", text),
        )


def _of_restarts(state: JobState) -> Iterator[Deadline]:
    name = state.ref.name
    if len(state.run_history.disk_evictions) >= MAX_DISK_EVICTIONS:
        text = (
            f"{name} failed: it was evicted twice for its use of the disk. Write less, or write to a volume."
        )
        rank = next((rank for rank in reversed(state.all_ranks) if rank.disk_eviction), None)
        if rank:
            text += f" Rank {rank.number} on node {rank.node}: {rank.disk_eviction}"
        yield Deadline(
            0, Failure("JobFailed", text, rank.number if rank else None, rank.node if rank else None)
        )
    # The pods end the job at one past this, but only if they get as far as starting.
    last = dict(conventions.variables(state.jobset)).get("_KONDUKTOR_LAST_ATTEMPT")
    if last and state.restarts > int(last) + 1:
        text = f"{name} failed: it has had {state.restarts} restarts, which is more than job_config allows."
        yield Deadline(0, Failure("JobDisrupted", text))
    if (
        state.phase == PENDING
        and (done := state.done_before_resuming)
        and conventions.has_barrier(state.jobset)
    ):
        text = (
            f"{name} failed: it was suspended after rank {done[0].number} had finished. Kubernetes does not "
            "run that rank again, so the others cannot go on."
        )
        yield Deadline(0, Failure("JobDisrupted", text))


def _of_time_limit(state: JobState, now: float) -> Iterator[Deadline]:
    """The cluster bounds each run, and Kueue their total. Without Kueue, that is left to us."""
    limit = state.time_limit
    has_parts = state.run_history.run_seconds or state.has_stages
    if limit and has_parts and state.placed_at is not None and not state.workload:
        yield Deadline(now + limit - state.run_time(now), out_of_time(state, limit))


def _of_start(state: JobState, timeouts: Timeouts, now: float, seen: FirstSeen) -> Iterator[Deadline]:
    def failure(kind: str, text: str) -> Failure:
        hint = f"`kubectl describe jobset {state.ref.name}` may say why."
        return Failure(kind, f"{state.ref.name} {text}. {describe_wait(state, now) or hint}")

    reasons = wait_reasons(state)
    has_warnings = any(each.code in (WaitCode.CREATE_FAILED, WaitCode.POD_WARNING) for each in reasons)
    # A restart whose pods are refused has nothing to date it.
    refused_since = seen.since("refused", not state.ranks and has_warnings, now)
    began = _wait_for_late_pods(state, now, seen)
    blocking = [
        rank
        for rank in state.terminating_ranks
        if rank.attempt < state.restarts or not state.was_replaced(rank)
    ]
    if timeouts.startup and blocking and (state.phase == PENDING or state.is_stopping):
        text = f"did not restart or end within startup_timeout ({timeouts.startup:g} s)"
        yield Deadline(blocking[0].deletion_deadline + timeouts.startup, failure("StartupError", text))
    if state.phase not in (PENDING, SUSPENDED) or (state.phase == PENDING and state.is_stopping):
        return
    if any(each.permanent for each in reasons):
        yield Deadline(0, failure("StartupError", "can never start"))
    if (placed := state.placed_at) is None:
        if timeouts.queue and (since := state.waiting_since or refused_since):
            text = f"got no node within queue_timeout ({timeouts.queue:g} s)"
            yield Deadline(max(since, began) + timeouts.queue, failure("QueueTimeout", text))
    # A missing pod may have finished and been collected, so it counts only if its creation is refused.
    elif timeouts.startup and (state.has_pending_pod or has_warnings):
        text = f"did not start on every rank within startup_timeout ({timeouts.startup:g} s)"
        yield Deadline(max(placed, began) + timeouts.startup, failure("StartupError", text))


def _wait_for_late_pods(state: JobState, now: float, seen: FirstSeen) -> float:
    """When it began, or 0. A manifest's pod may be a later stage or a replacement, hours into the job."""
    waits = state.phase == PENDING and not conventions.uses_entrypoint(state.jobset)
    lacking_since = seen.since("lacking pods", waits and not state.has_pending_pod, now)
    pending = (rank.created_at for rank in state.ranks if rank.phase == PENDING)
    return min(pending, default=lacking_since or 0) if waits else 0
