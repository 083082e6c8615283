"""Why a job is not running yet, and how long it may take."""

from dataclasses import dataclass

from airflow_provider_konduktor.jobs.outcome import Failure
from airflow_provider_konduktor.jobs.ranks import Rank, condition
from airflow_provider_konduktor.jobs.state import PENDING, SUSPENDED, JobState

ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
HOPELESS_WAITS = ("InvalidImageName", "ErrImageNeverPull")


@dataclass(frozen=True)
class Timeouts:
    """Seconds, or None for no limit."""

    queue: float | None = None
    startup: float | None = None


@dataclass(frozen=True)
class Deadline:
    at: float
    failure: Failure


def obstacles(state: JobState) -> dict[str, str]:
    """A sentence for each thing in the way, by a key that stays the same while that thing does."""
    if state.phase == SUSPENDED:
        return {SUSPENDED: "It is suspended, as a job is while it waits in a queue."}
    found: dict[str, str] = {}
    for rank in sorted(state.ranks, key=lambda rank: rank.number):
        if rank.phase != PENDING or rank.leaving:
            continue
        scheduled = condition(rank.pod, "PodScheduled")
        if scheduled.get("status") == "False":
            cause = scheduled.get("message") or scheduled.get("reason", "")
            found.setdefault(cause, f"Rank {rank.number} has no node: {cause}")
        for reason, message in _waits(rank):
            # The kubelet swings between these two for as long as a pull fails.
            key = "ErrImagePull" if reason == "ImagePullBackOff" else reason
            found.setdefault(key, f"Rank {rank.number} cannot start: {reason}: {message}")
    return found


def next_deadline(state: JobState, timeouts: Timeouts) -> Deadline | None:
    """From the cluster's own timestamps, so that a restart of Airflow neither resets nor trips it."""
    if state.phase not in (PENDING, SUSPENDED) or (state.phase == PENDING and state.is_coming_down):
        return None
    name = state.ref.name
    placed = state.placed_at
    causes = " ".join(obstacles(state).values()) or f"`kubectl describe jobset {name}` may say why."
    if any(reason in HOPELESS_WAITS for rank in state.ranks for reason, _ in _waits(rank)):
        return Deadline(0, Failure("StartupError", f"{name} can never start. {causes}"))
    if placed is None and timeouts.queue and (since := state.waiting_since):
        text = f"{name} got no node within queue_timeout ({timeouts.queue:g} s). {causes}"
        return Deadline(since + timeouts.queue, Failure("QueueTimeout", text))
    # A missing pod may have finished and been collected. One that never came is the barrier's to notice.
    if placed is not None and timeouts.startup and state.has_pending_pod:
        text = f"{name} did not start on every rank within startup_timeout ({timeouts.startup:g} s). {causes}"
        return Deadline(placed + timeouts.startup, Failure("StartupError", text))
    return None


def _waits(rank: Rank) -> list[tuple[str, str]]:
    waits = (container["state"].get("waiting", {}) for container in rank.containers)
    return [
        (wait["reason"], wait.get("message", ""))
        for wait in waits
        if wait.get("reason") and wait["reason"] not in ORDINARY_WAITS
    ]
