"""Explain why a pod's container failed."""

import signal
from dataclasses import dataclass
from typing import Generic, TypeVar

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import CONTAINER, GIVE_UP_CODE, Object
from airflow_provider_konduktor._core.manifests.unsaved import NO_BUCKET_ADVICE
from airflow_provider_konduktor._core.pods.pod import OOM_KILLED, Pod, deletion_requested_at

P = TypeVar("P", bound=Pod)
STEPS = {
    "bucket": " while checking that it can write its outputs",
    "files": " while fetching its files",
    "setup": " in setup",
    "ssh": " while starting SSH",
    "barrier": " at the barrier",
    "checkpoint": " while restoring its checkpoint",
    "smoke": " at its smoke request",
    "outputs": " while uploading its outputs",
}


@dataclass(frozen=True)
class FailedPod(Generic[P]):
    """A pod that failed. `ending` is its failed container's last state, and {} if none ran."""

    pod: P
    container: str
    ending: Object

    @property
    def exit_code(self) -> int | None:
        report = self.pod.report
        return report.exit if report else self.ending.get("exitCode")

    @property
    def disruption(self) -> str | None:
        pod = self.pod.item
        if (target := condition(pod, "DisruptionTarget")).get("status") == "True":
            return f"{target.get('reason')}: {target.get('message')}"
        if pod.get("status", {}).get("reason") == "Evicted":
            return f"Evicted: {pod['status'].get('message')}"
        # Only the node controller makes a pod unready whose containers were last known to be ready.
        ready, containers = condition(pod, "Ready"), condition(pod, "ContainersReady")
        lost = (ready.get("status"), containers.get("status")) == ("False", "True")
        return "its node stopped answering" if lost and not pod["spec"].get("readinessGates") else None

    @property
    def has_ended(self) -> bool:
        return bool(self.ending) or self.pod.phase == "Failed"

    @property
    def has_recovered(self) -> bool:
        """The ending is that of an earlier run of a container, which was started again."""
        states = (each["state"] for each in self.pod.containers if each["name"] == self.container)
        return bool(self.ending) and any(
            "waiting" not in each and each.get("terminated") != self.ending for each in states
        )

    @property
    def was_told_to_stop(self) -> bool:
        """Told to stop, by the cluster or because another rank had failed."""
        if report := self.pod.report:
            return report.how == "stopped"
        if self.disruption or (asked := deletion_requested_at(self.pod.item)) is None:
            return bool(self.disruption)
        return asked < self.ended_at or (asked == self.ended_at and self.exit_code in (137, 143))

    @property
    def ended_at(self) -> float:
        return parse_time(self.ending["finishedAt"]) if self.ending.get("finishedAt") else float("inf")


def cause_of(failed: FailedPod[P]) -> tuple[str, str]:
    """The name of its error, and words that follow the pod's name."""
    pod, ending, code = failed.pod, failed.ending, failed.exit_code
    if ending.get("reason") == OOM_KILLED:
        return "OOMKilled", f"ran out of memory{_memory_limit(failed)}{_after(ending)}. Raise its memory."
    if pod.report and pod.report.step == "unsaved":
        return (
            "OutputsNotSaved",
            f"wrote files to $KONDUKTOR_OUTPUT_DIR, and there is no bucket to keep them. {NO_BUCKET_ADVICE}",
        )
    if failed.container == CONTAINER and ending.get("exitCode") == GIVE_UP_CODE:
        return "JobDisrupted", "did not start, since the job has had more restarts than job_config allows."
    if pod.disk_eviction:
        return "JobFailed", f"was evicted for its use of the disk{_after(ending)}: {pod.disk_eviction}"
    if failed.disruption:
        return "JobDisrupted", f"was disrupted{_after(ending)} ({failed.disruption})."
    if failed.was_told_to_stop:
        return "JobDisrupted", f"was told to stop{_after(ending)}."
    if not ending:
        status = pod.item["status"]
        return "JobFailed", f"could not run ({status.get('reason')}: {status.get('message')})."
    if ending.get("reason") in ("StartError", "ContainerCannotRun"):
        return "JobFailed", f"could not start: {ending.get('message')}"
    where = STEPS.get(pod.report.step, "") if pod.report else ""
    if failed.container != pod.main_container:
        where = f" in container {failed.container}"
    return "JobFailed", f"ended with exit code {code}{_signal_name(code)}{where}{_after(ending)}."


def _memory_limit(failed: FailedPod[P]) -> str:
    for container in failed.pod.item["spec"]["containers"]:
        limit = container.get("resources", {}).get("limits", {}).get("memory")
        if container["name"] == failed.container and limit:
            return f" (limit {limit})"
    return ""


def _signal_name(code: int | None) -> str:
    # Only these have the same number on the worker's system as on Linux.
    shared = (signal.SIGHUP, signal.SIGINT, signal.SIGILL, signal.SIGABRT, signal.SIGFPE, signal.SIGKILL)
    names = {128 + each: each.name for each in (*shared, signal.SIGSEGV, signal.SIGPIPE, signal.SIGTERM)}
    return f" ({names[code]})" if code in names else ""


def _after(ending: Object) -> str:
    if not (ending.get("startedAt") and ending.get("finishedAt")):
        return ""
    return f" after {duration(parse_time(ending['finishedAt']) - parse_time(ending['startedAt']))}"
