"""Warning events tell what no status does: why a Job or a pod is not made, or a volume not mounted."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.status.ranks import parse_time
from airflow_provider_konduktor._core.jobs.status.state import PENDING, JobState
from airflow_provider_konduktor._core.kube.error_redaction import redacted
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.timings import timings

# A pod's status says these too.
IN_THE_STATUS = ("FailedScheduling", "Failed", "BackOff", "InspectFailed", "ErrImageNeverPull", "Unhealthy")
# The template cannot be changed, so these cannot be put right. A quota or a missing account can.
HOPELESS = re.compile(r" is invalid: |violates PodSecurity|must specify |usage per (Container|Pod) is")
PASSES_AT_ONCE = re.compile(r"failed to sync \w+ cache|already exists|not registered")
# What differs between one try of a controller and its next.
INCIDENTAL = re.compile(
    r'^\(combined from similar events\): |Error creating: |(?<=[Pp]ods) "[^"]*"|(?<=Pod) "[^"]*"'
)


@dataclass(frozen=True)
class Complaint:
    """`key` stays the same while the cause does."""

    key: str
    text: str
    hopeless: bool = False


def key_of(message: str) -> str:
    """Return a key that stays the same while only amounts and counts change. Digits in a name are kept."""
    cause = re.sub(r'("[^"]*")|(?<![\w.-])\d[\d.]*', r"\1", message)
    return f"{cause[:100]} {zlib.crc32(cause.encode(errors='replace')):x}"


def complaints(state: JobState) -> list[Complaint]:
    """Those that still hold."""
    return list({each.key: each for each in _all(state)}.values())


def _all(state: JobState) -> Iterator[Complaint]:
    name = state.ref.name
    jobs = {f"{name}-{job}-{index}" for job, group in state.groups.items() for index in range(group.replicas)}
    waiting = {rank.uid: rank for rank in state.ranks if rank.phase == PENDING and not rank.leaving}
    lacks_pods = state.phase == PENDING and len(state.ranks) < state.expected_size
    for event in _latest(state):
        subject, message = event["involvedObject"], INCIDENTAL.sub("", event.get("message", ""))
        if PASSES_AT_ONCE.search(message):
            continue
        told = redacted(message, state.jobset)
        key, rank = key_of(told), waiting.get(subject.get("uid"))
        reason = reason_of(event)
        if rank and reason not in IN_THE_STATUS:
            yield Complaint(key, f"Rank {rank.number} cannot start: {reason}: {told}")
        elif subject.get("uid") == state.ref.uid and reason.endswith("CreationFailed") and not state.ranks:
            yield Complaint(key, f"It cannot start: {reason}: {told}", bool(HOPELESS.search(message)))
        elif lacks_pods and subject.get("name") in jobs and reason == "FailedCreate":
            yield Complaint(key, f"Its pods cannot be created: {told}", bool(HOPELESS.search(message)))


def _latest(state: JobState) -> list[Object]:
    """The last event of each object and reason, unless it is from before the present run."""
    began = max(state.created_at, state.suspend_changed_at - 1, state.run_history.until)
    events = sorted((event for event in state.warnings if time_of(event) >= began), key=time_of)
    last = {(event["involvedObject"].get("uid"), reason_of(event)): event for event in events}
    # The kubelet tells of each volume by itself, in turn.
    mounts = (
        event
        for event in events
        if reason_of(event) == "FailedMount"
        and time_of(last[event["involvedObject"].get("uid"), "FailedMount"]) - time_of(event)
        < timings.mount_event_lifetime
    )
    return [*mounts, *last.values()]


def reason_of(event: Object) -> str:
    """Return an event's reason, which is an optional field."""
    return str(event.get("reason") or "Warning")


def time_of(event: Object) -> float:
    stamp = (event.get("series") or {}).get("lastObservedTime") or event.get("lastTimestamp")
    return parse_time(stamp or event["metadata"]["creationTimestamp"])
