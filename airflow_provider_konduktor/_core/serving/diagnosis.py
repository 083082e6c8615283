"""Why a rollout waits, and whether it has failed."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.status.failure import FailedRank, cause_of, duration
from airflow_provider_konduktor._core.jobs.status.ranks import condition, has_ended
from airflow_provider_konduktor._core.jobs.status.wait_reasons import HOPELESS_WAITS, key_of_wait, waits_of
from airflow_provider_konduktor._core.jobs.status.warning_events import (
    HOPELESS,
    INCIDENTAL,
    PASSES_AT_ONCE,
    key_of,
    reason_of,
    time_of,
)
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.error_redaction import redacted
from airflow_provider_konduktor._core.kube.log_masking import mask_for
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.serving.history import Rollout
from airflow_provider_konduktor._core.serving.state import DeploymentState, Replica, last_terminated
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|does not exist")
NO_PLACE = re.compile(r"Insufficient|free ports")
CRASH_LOOP, PULL = "CrashLoopBackOff", "ErrImagePull"
# A pod's status says these too.
IN_THE_STATUS = ("FailedScheduling", "Failed", "BackOff", "InspectFailed", "ErrImageNeverPull")
NO_ROOM = (
    " The old pods keep their place until new ones are ready. Where nothing is spare, set serving.rollout to "
    "replace, or a manifest's maxSurge to 0."
)


@dataclass(frozen=True)
class Fault:
    """It fails the rollout `at` that time. `cause` is a sentence without its capital."""

    at: float
    reason: str
    cause: str
    replica: Replica | None = None
    container: str | None = None


class Diagnosis:
    def __init__(self, state: DeploymentState, warnings: Iterable[Object]) -> None:
        self._state = state
        # The latest of each pod and reason.
        self._warnings = {
            (each["involvedObject"].get("uid"), reason_of(each)): each.get("message", "").strip()
            for each in sorted(warnings, key=time_of)
        }
        self._unready = [each for each in state.new_pods if each.ready_at is None]

    @property
    def _remedy(self) -> str:
        state = self._state
        staying = sum(
            "deletionTimestamp" not in each["metadata"] and not has_ended(each) for each in state.pods
        )
        return NO_ROOM if staying > max(state.replicas, len(state.new_pods)) else ""

    def obstacles(self) -> dict[str, str]:
        """A sentence for each thing in the way, by a key that stays the same while that thing does."""
        found: dict[str, str] = {}
        if self._state.deployment["spec"].get("paused") and not self._state.history.claimed_by:
            found["paused"] = "It is paused, until `kubectl rollout resume`."
        if refusal := self._refusal():
            found[key_of(refusal)] = f"Its pods cannot be created: {refusal}"
        for replica in self._unready:
            for key, text in self._of_replica(replica):
                found.setdefault(key, f"The pod {replica.name} {self._safe(text)}")
        return found

    def _of_replica(self, replica: Replica) -> Iterator[tuple[str, str]]:
        scheduled = condition(replica.pod, "PodScheduled")
        if gates := [each["name"] for each in replica.pod["spec"].get("schedulingGates", ())]:
            yield (
                "gated",
                f"is held back by {', '.join(gates)}, as it is until a queue admits it.{self._remedy}",
            )
        elif scheduled.get("status") == "False":
            cause = scheduled.get("message", "").partition(" preemption:")[0]
            cause = cause.removesuffix(" no new claims to deallocate,")
            yield key_of(cause), f"has no node: {cause}{self._remedy if NO_PLACE.search(cause) else ''}"
        for reason, message in _waits(replica):
            yield key_of_wait(reason, message), f"cannot start: {reason}: {message}"
        for status in replica.containers:
            if status.get("restartCount") and (ending := last_terminated(status)):
                yield (
                    f"restarted {status['name']}",
                    f"{self._crash(replica, status['name'], ending)} It is started again.",
                )
        for (uid, reason), message in self._warnings.items():
            if uid == replica.uid and reason not in IN_THE_STATUS and not PASSES_AT_ONCE.search(message):
                if reason != "Unhealthy":
                    yield key_of(message), f"is held up: {reason}: {message}"
                # Every server refuses connections while it loads.
                elif "statuscode" in message:
                    yield key_of(message), f"is not ready: {message}"

    def next_fault(self, rollout: Rollout | None, first_seen: FirstSeen, now: float) -> Fault | None:
        """The first that is due, or else the one that soonest will be."""
        faults = [*self._of_pods(first_seen, now), *self._of_limits(rollout)]
        return min(faults, key=lambda each: max(each.at, now), default=None)

    def _of_pods(self, first_seen: FirstSeen, now: float) -> Iterator[Fault]:
        if HOPELESS.search(refusal := self._refusal()):
            yield Fault(0, "FailedCreate", f"its pods cannot be created: {refusal}")
        for replica in self._unready:
            yield from self._crash_loops(replica)
            waits = _waits(replica)
            since = first_seen.since(replica.uid, bool(waits), now) or now
            for reason, message in waits:
                hopeless = reason in HOPELESS_WAITS or (reason == PULL and NO_SUCH_IMAGE.search(message))
                cause = self._safe(f"the pod {replica.name} cannot start: {reason}: {message}")
                yield Fault(0 if hopeless else since + timings.container_wait_timeout, reason, cause, replica)

    def _crash_loops(self, replica: Replica) -> Iterator[Fault]:
        for status in replica.crash_loops:
            name, ending = status["name"], last_terminated(status)
            reason = "OOMKilled" if ending.get("reason") == "OOMKilled" else CRASH_LOOP
            if replica.report and replica.report.step == "smoke":
                reason = "SmokeFailed"
            cause = f"the pod {replica.name} on node {replica.node} {self._crash(replica, name, ending)}"
            yield Fault(0, reason, f"{cause} It has ended {status['restartCount'] + 1} times.", replica, name)

    def _crash(self, replica: Replica, container: str, ending: Object) -> str:
        failed, probe = FailedRank(replica, container, ending), self._warnings.get((replica.uid, "Unhealthy"))
        if failed.was_told_to_stop and not failed.disruption:
            return f"was stopped for failing a probe. {self._safe(probe or 'See serving.probe').rstrip('.')}."
        if ending.get("reason") == "Completed":
            return "ended with exit code 0, and a server must keep running."
        return self._safe(cause_of(failed)[1])

    def _of_limits(self, rollout: Rollout | None) -> Iterator[Fault]:
        state, first = self._state, self._unready[0] if self._unready else None
        if rollout is None:
            # One of ours has a limit of its own. Kubernetes's is by default too short for a large model.
            progress = condition(state.deployment, "Progressing")
            if state.is_observed and progress.get("reason") == "ProgressDeadlineExceeded":
                yield Fault(0, progress["reason"], f"{progress['message']} {self.describe_wait()}", first)
            return
        if state.has_served:
            return
        if limit := rollout.terms.timeout:
            # Afresh for each pod that gets ready, since they may load one after another. But one may flap.
            since = max([rollout.started_at, *(each.ready_at or 0 for each in state.new_pods)])
            each_pod = limit + state.deployment["spec"].get("minReadySeconds", 0)
            at = min(since + each_pod, rollout.started_at + each_pod * max(state.replicas, 1))
            if state.new_ready >= state.replicas:  # They were in time. Only the controller has yet to say so.
                at += timings.container_wait_timeout
            cause = (
                f"its pods were not ready within startup_timeout ({duration(limit)}). {self.describe_wait()}"
            )
            yield Fault(at, "Timeout", cause, first)
        for replica in (each for each in self._unready if not each.node):
            at = max(replica.created_at, rollout.started_at) + (rollout.terms.queue_timeout or math.inf)
            yield Fault(
                at, "Timeout", f"a pod got no node within provision_timeout. {self.describe_wait()}", replica
            )

    def describe_wait(self) -> str:
        """For a wait that has lasted, so it also names what is ordinary at first."""
        told = [
            f"{self._state.new_ready} of {self._state.replicas} new pods are ready.",
            *self.obstacles().values(),
        ]
        for replica in self._unready[:1]:
            probe = self._safe(self._warnings.get((replica.uid, "Unhealthy"), ""))
            if probe and "statuscode" not in probe:
                told.append(f"The pod {replica.name} is not ready: {probe}")
            if "connection refused" in probe.lower():
                told.append("If it has loaded, check that it listens on that port, and on 0.0.0.0")
        return " ".join(f"{each.rstrip('.')}." for each in told)

    def _refusal(self) -> str:
        failure = condition(self._state.new_set or {}, "ReplicaFailure")
        return self._safe(INCIDENTAL.sub("", dig(failure, "message") or ""))

    def _safe(self, message: str) -> str:
        return " ".join(redacted(message, self._state.deployment).replace("\0", "").split())


async def shown_warnings(client: Client, state: DeploymentState, warnings: Iterable[Object]) -> list[Object]:
    """Those about new pods. The kubelet quotes what a probe printed, which may hold a secret."""
    pods, shown = {each.uid: each for each in state.new_pods if each.ready_at is None}, []
    for event in warnings:
        if replica := pods.get(event["involvedObject"].get("uid")):
            try:
                message = (await mask_for(client, replica.log_source().hidden))(event.get("message", ""))
            except ClusterError:
                message = "Its message is not shown, since the pod's secrets could not be read to hide them."
            shown.append(event | {"message": message})
    return shown


def _waits(replica: Replica) -> list[tuple[str, str]]:
    """The kubelet swings between two reasons for as long as a pull fails."""
    found = (
        (PULL if reason == "ImagePullBackOff" else reason, message) for reason, message in waits_of(replica)
    )
    return [each for each in found if each[0] != CRASH_LOOP]
