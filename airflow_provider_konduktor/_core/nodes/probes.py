"""Run a short Job on each of some nodes, say how each ended, and remove them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.jobs.status.failure import duration
from airflow_provider_konduktor._core.jobs.status.ranks import Rank, condition
from airflow_provider_konduktor._core.jobs.status.wait_reasons import HOPELESS_WAITS, waits_of
from airflow_provider_konduktor._core.jobs.status.warning_events import HOPELESS, INCIDENTAL, time_of
from airflow_provider_konduktor._core.jobs.watch.monitor import sleep_until
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.pod_logs import LogSource
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import PROBE_LABEL
from airflow_provider_konduktor._core.manifests.probe import CONTAINER, Probe, probe_job
from airflow_provider_konduktor._core.pods.log_tail import tail
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

ALL = "all"
JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"
SUBJECTS = (
    WatchSpec("Job", lambda _: [ALL], labels=PROBE_LABEL),
    WatchSpec("Pod", lambda _: [ALL], labels=PROBE_LABEL),
    WatchSpec("Event", lambda _: [ALL], fields="type=Warning"),
)
MAX_LINES = 20_000
POD_SECURITY_REMEDY = " Use a namespace whose Pod Security level allows that."


@dataclass(frozen=True)
class ProbeOptions:
    """Where the Jobs run, and how long they are waited for."""

    namespace: str
    seconds: float
    pull_secrets: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    """With no `trouble`, the command exited with 0."""

    probe: Probe
    trouble: str = ""
    lines: list[str] = field(default_factory=list)


async def runtime_for_gpus(cluster: Cluster) -> Object:
    """For a pod's spec. Where NVIDIA's runtime is not the default, as on k3s, only this class has GPUs."""
    try:
        found = await cluster.find("RuntimeClass", "", "nvidia")
    except ApiError as error:
        if error.status != 403:
            raise
        return {}
    return {"runtimeClassName": "nvidia"} if found else {}


async def run_probes(
    cluster: Cluster, options: ProbeOptions, probes: Sequence[Probe], wait: bool = True
) -> AsyncGenerator[Result, None]:
    """Each result as it comes. Without `wait`, only those that are there, and the other Jobs stay."""
    left, done = {each.name: each for each in probes}, list[str]()
    scene, give_up_at = _Scene(), time.time() + options.seconds
    seconds = options.seconds + timings.probe_deadline_margin if wait else timings.detached_probe_deadline
    try:
        for probe in probes:
            if refusal := await _create(cluster, options, probe, seconds):
                yield Result(left.pop(probe.name), f"its Job was refused. {refusal}")
        with ExitStack() as stack:
            for subject in SUBJECTS if left else ():
                stack.enter_context(cluster.subscribe(subject, options.namespace, ALL, scene))
            while left:
                await scene.catch_up()
                late = wait and time.time() >= give_up_at
                for name, probe in list(left.items()):
                    if result := await _result(cluster, options, scene, probe, late):
                        done.append(left.pop(name).name)
                        yield result
                if not (wait and left):
                    break
                await sleep_until(scene.wake, give_up_at)
    finally:
        await _remove(cluster, options.namespace, [*done, *(left if wait else ())])


async def _create(cluster: Cluster, options: ProbeOptions, probe: Probe, seconds: float) -> ApiError | None:
    job = probe_job(probe, options.namespace, options.pull_secrets, seconds)
    try:
        await cluster.request("POST", await cluster.path("Job", options.namespace), job)
    except ApiError as error:
        if error.retryable:
            raise
        return None if error.status == 409 else error  # With 409, an earlier run made it.
    return None


async def _remove(cluster: Cluster, namespace: str, names: Iterable[str]) -> None:
    """What this cannot remove goes by its own time limits."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timings.probe_delete_timeout):
            deletes = (cluster.delete("Job", namespace, name, None, "Background") for name in names)
            await asyncio.gather(*deletes, return_exceptions=True)


async def _result(
    cluster: Cluster, options: ProbeOptions, scene: "_Scene", probe: Probe, late: bool
) -> Result | None:
    if (job := scene.jobs.get(probe.name)) is None:
        return Result(probe, f"its Job {probe.name} was deleted.")
    pod = scene.pods.get(job["metadata"]["uid"])
    if pod and (ending := Rank(0, pod, False).main_terminated):
        try:
            lines = await tail(
                cluster, LogSource(options.namespace, pod["metadata"]["name"], CONTAINER), MAX_LINES
            )
        except ClusterError as error:
            return Result(probe, f"its pod's log cannot be read. {error}")
        said = " / ".join(line[:200] for line in lines[-3:]) or ending.get("message") or ending.get("reason")
        code = ending["exitCode"]
        return Result(probe, f"it ended with exit code {code}: {said}" if code else "", lines)
    obstacle, hopeless = _obstacle(job, pod, scene)
    if hopeless:
        return Result(probe, f"its pod cannot run: {obstacle}")
    return Result(probe, f"it did not end in {duration(options.seconds)}: {obstacle}") if late else None


def _obstacle(job: Object, pod: Object | None, scene: "_Scene") -> tuple[str, bool]:
    """And whether waiting is of no use."""
    if pod and pod["status"].get("phase") == "Failed":
        return f"{pod['status'].get('reason')}: {pod['status'].get('message')}", True
    if pod and "deletionTimestamp" in pod["metadata"]:
        return "it was deleted.", True
    # Any other failure of a Job shows in its pod, whose watch may be the slower.
    if (failed := condition(job, "Failed")).get("reason") == "DeadlineExceeded":
        return failed["message"], True
    if not pod and job["metadata"]["uid"] in scene.ended_before:
        return "an earlier run's Job has ended, and its pod has gone with its answer.", True
    if pod and pod["status"].get("phase") == "Running":
        return "it was still running.", False
    for reason, message in waits_of(Rank(0, pod, False)) if pod else ():
        return f"{reason}: {message}", reason in HOPELESS_WAITS
    if warning := scene.warnings.get((pod or job)["metadata"]["uid"]):
        text = INCIDENTAL.sub("", warning.get("message", ""))
        remedy = POD_SECURITY_REMEDY if "violates PodSecurity" in text else ""
        return text.rstrip(".") + "." + remedy, bool(HOPELESS.search(text) or "hostPath type check" in text)
    if job["spec"].get("suspend"):
        return "its Job is suspended, as Kueue does to one that names no queue.", False
    return "it has not started." if pod else "its Job has no pod.", False


class _Scene:
    """What the watches show: Jobs by name, and each one's pod and latest warnings by their subject's UID."""

    def __init__(self) -> None:
        self.wake = asyncio.Event()
        self.jobs: dict[str, Object] = {}
        self.pods: dict[str, Object] = {}
        self.warnings: dict[str, Object] = {}
        # The UIDs of Jobs that were first seen after their end.
        self.ended_before: set[str] = set()
        self._listed: set[str] = set()
        self._error: Exception | None = None

    async def catch_up(self) -> None:
        while not self._error and len(self._listed) < len(SUBJECTS):
            self.wake.clear()
            await self.wake.wait()
        self.wake.clear()
        if self._error:
            raise self._error

    def seen(self, kind: str, item: Object, gone: bool) -> None:
        metadata = item["metadata"]
        if kind == "Job" and gone:
            self.jobs.pop(metadata["name"], None)
        elif kind == "Job":
            if kind not in self._listed and (condition(item, "Complete") or condition(item, "Failed")):
                self.ended_before.add(metadata["uid"])
            self.jobs[metadata["name"]] = item
        elif kind == "Pod":
            self.pods[metadata["labels"].get(JOB_UID_LABEL, "")] = item
        else:
            subject = item["involvedObject"].get("uid", "")
            self.warnings[subject] = max(item, self.warnings.get(subject, item), key=time_of)
        self.wake.set()

    def on_synced(self, kind: str) -> None:
        self._listed.add(kind)
        self.wake.set()

    def on_error(self, kind: str, error: Exception, fatal: bool) -> None:
        if fatal or kind not in self._listed:
            self._error = error
        self.wake.set()
