"""Why a rollout waits, and whether it has failed."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.error_redaction import redacted
from airflow_provider_konduktor._core.kube.log_masking import mask_for
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.pods.failure import FailedPod, cause_of
from airflow_provider_konduktor._core.pods.pod import has_ended
from airflow_provider_konduktor._core.pods.wait_reasons import (
    PULL_FAILED,
    WaitCode,
    WaitReason,
    create_failure,
    key_of,
    messages_by_key,
    pod_wait_reasons,
)
from airflow_provider_konduktor._core.pods.warning_events import (
    PROBE_FAILED,
    current_warnings,
    event_message,
    event_reason,
)
from airflow_provider_konduktor._core.serving.history import Rollout
from airflow_provider_konduktor._core.serving.state import DeploymentState, Replica, last_terminated
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|does not exist")
NO_PLACE = re.compile(r"Insufficient|free ports")
CRASH_LOOP = "CrashLoopBackOff"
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
    """Explains one state of a Deployment, given the Warning Events of its new pods."""

    def __init__(self, state: DeploymentState, warnings: Iterable[Object]) -> None:
        self._state = state
        self._warnings = current_warnings(warnings)
        self._unready = [each for each in state.new_pods if each.ready_at is None]

    @property
    def _remedy(self) -> str:
        state = self._state
        staying = sum(
            "deletionTimestamp" not in each["metadata"] and not has_ended(each) for each in state.pods
        )
        return NO_ROOM if staying > max(state.replicas, len(state.new_pods)) else ""

    def wait_reasons(self) -> Iterator[WaitReason]:
        """Yield every reason why the rollout has not finished."""
        if self._state.deployment["spec"].get("paused") and not self._state.history.claimed_by:
            yield WaitReason(WaitCode.SUSPENDED, "paused", "It is paused, until `kubectl rollout resume`.")
        if refused := self._create_failure():
            yield refused
        for replica in self._unready:
            yield from self._replica_wait_reasons(replica)

    def _replica_wait_reasons(self, replica: Replica) -> Iterator[WaitReason]:
        subject = f"The pod {replica.name}"
        for reason in pod_wait_reasons(replica, self._warnings, subject, self._safe):
            is_full = reason.code is WaitCode.UNSCHEDULABLE and NO_PLACE.search(reason.message)
            if is_full or reason.code is WaitCode.SCHEDULING_GATED:
                yield replace(reason, message=reason.message + self._remedy)
            elif reason.reason != CRASH_LOOP:  # The restart below says why the container crashed.
                yield reason
        for status in replica.containers:
            if status.get("restartCount") and (ending := last_terminated(status)):
                message = f"{subject} {self._crash(replica, status['name'], ending)} It is started again."
                yield WaitReason(WaitCode.CONTAINER_RESTARTED, f"restarted {status['name']}", message)
        # Every server refuses connections while it loads, so only an HTTP error is worth reporting.
        if "statuscode" in (probe := self._probe_failure(replica)):
            yield WaitReason(WaitCode.POD_WARNING, key_of(probe), f"{subject} is not ready: {probe}")

    def _create_failure(self) -> WaitReason | None:
        failure = condition(self._state.new_set or {}, "ReplicaFailure")
        return create_failure(failure, self._safe) if failure.get("message") else None

    def _probe_failure(self, replica: Replica) -> str:
        """Return the kubelet's latest message about a failed probe of this pod, or an empty string."""
        for event in self._warnings:
            if event["involvedObject"].get("uid") == replica.uid and event_reason(event) == PROBE_FAILED:
                return self._safe(event_message(event))
        return ""

    def next_fault(self, rollout: Rollout | None, first_seen: FirstSeen, now: float) -> Fault | None:
        """The first that is due, or else the one that soonest will be."""
        faults = [*self._of_pods(first_seen, now), *self._of_limits(rollout)]
        return min(faults, key=lambda each: max(each.at, now), default=None)

    def _of_pods(self, first_seen: FirstSeen, now: float) -> Iterator[Fault]:
        if (refused := self._create_failure()) and refused.permanent:
            yield Fault(0, refused.reason, _as_clause(refused))
        for replica in self._unready:
            yield from self._crash_loops(replica)
            waits = [
                each
                for each in self._replica_wait_reasons(replica)
                if each.code is WaitCode.CONTAINER_WAITING
            ]
            since = first_seen.since(replica.uid, bool(waits), now) or now
            for wait in waits:
                has_no_image = wait.reason == PULL_FAILED and NO_SUCH_IMAGE.search(wait.message)
                at = 0 if wait.permanent or has_no_image else since + timings.container_wait_timeout
                yield Fault(at, wait.reason, _as_clause(wait), replica)

    def _crash_loops(self, replica: Replica) -> Iterator[Fault]:
        for status in replica.crash_loops:
            name, ending = status["name"], last_terminated(status)
            reason = "OOMKilled" if ending.get("reason") == "OOMKilled" else CRASH_LOOP
            if replica.report and replica.report.step == "smoke":
                reason = "SmokeFailed"
            cause = f"the pod {replica.name} on node {replica.node} {self._crash(replica, name, ending)}"
            yield Fault(0, reason, f"{cause} It has ended {status['restartCount'] + 1} times.", replica, name)

    def _crash(self, replica: Replica, container: str, ending: Object) -> str:
        failed, probe = FailedPod(replica, container, ending), self._probe_failure(replica)
        if failed.was_told_to_stop and not failed.disruption:
            return f"was stopped for failing a probe. {(probe or 'See serving.probe').rstrip('.')}."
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
            *messages_by_key(self.wait_reasons()).values(),
        ]
        for replica in self._unready[:1]:
            probe = self._probe_failure(replica)
            if probe and "statuscode" not in probe:
                told.append(f"The pod {replica.name} is not ready: {probe}")
            if "connection refused" in probe.lower():
                told.append("If it has loaded, check that it listens on that port, and on 0.0.0.0")
        return " ".join(f"{each.rstrip('.')}." for each in told)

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


def _as_clause(reason: WaitReason) -> str:
    return reason.message[0].lower() + reason.message[1:]
