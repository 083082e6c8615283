"""Read Warning Events, which say what no status does, such as why a pod was not created."""

import re
from collections.abc import Iterable

from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.timings import timings

# A pod's status shows these as well, so their Events add nothing.
REASONS_IN_POD_STATUS = ("FailedScheduling", "Failed", "BackOff", "InspectFailed", "ErrImageNeverPull")
# The message of a failed probe quotes the probe's output, which may hold a secret.
PROBE_FAILED = "Unhealthy"
# The kubelet and the controllers recover from these at their next attempt.
TRANSIENT = re.compile(r"failed to sync \w+ cache|already exists|not registered")
# These parts differ between two attempts of a controller, such as the name of the pod to create.
VOLATILE_TEXT = re.compile(
    r'^\(combined from similar events\): |Error creating: |(?<=[Pp]ods) "[^"]*"|(?<=Pod) "[^"]*"'
)


def event_reason(event: Object) -> str:
    """Return an Event's reason, which is an optional field."""
    return str(event.get("reason") or "Warning")


def event_message(event: Object) -> str:
    """Return the message of an Event or a condition, without the parts that change at each attempt."""
    return VOLATILE_TEXT.sub("", event.get("message") or "").strip()


def event_time(event: Object) -> float:
    """Return when an Event last occurred, as Unix time."""
    stamp = (event.get("series") or {}).get("lastObservedTime") or event.get("lastTimestamp")
    return parse_time(stamp or event["metadata"]["creationTimestamp"])


def current_warnings(events: Iterable[Object]) -> list[Object]:
    """Return the latest Event for each object and reason, and leave out the transient ones."""
    events = sorted(events, key=event_time)
    latest = {(event["involvedObject"].get("uid"), event_reason(event)): event for event in events}
    # The kubelet reports each failing volume in turn, so several FailedMount Events can be current at once.
    mounts = []
    for event in events:
        if event_reason(event) == "FailedMount":
            newest = latest[event["involvedObject"].get("uid"), "FailedMount"]
            if event_time(newest) - event_time(event) < timings.mount_event_lifetime:
                mounts.append(event)
    return [event for event in (*mounts, *latest.values()) if not TRANSIENT.search(event_message(event))]
