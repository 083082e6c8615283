"""Run a short Job on each of some nodes, say how each ended, and remove them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.informer import WatchSpec, one_key
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.kube.pod_logs import LogSource
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import PROBE_LABEL
from airflow_provider_konduktor._core.manifests.probe import CONTAINER, Probe, probe_job
from airflow_provider_konduktor._core.monitor.watch_set import WatchSet
from airflow_provider_konduktor._core.pods.log_tail import tail
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.pods.wait_reasons import WaitReason, create_failure, pod_wait_reasons
from airflow_provider_konduktor._core.pods.warning_events import event_time
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"
JOBS, PODS = WatchSpec("Job", one_key, labels=PROBE_LABEL), WatchSpec("Pod", one_key, labels=PROBE_LABEL)
WARNINGS = WatchSpec("Event", one_key, fields="type=Warning")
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


class _ProbeCache(WatchSet):
    """Keeps the Jobs by name, their pods by the Job's UID, and each object's latest Warning by UID."""

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        super().__init__(cluster, namespace)
        self.jobs: dict[str, Object] = {}
        self.pods: dict[str, Object] = {}
        self.warnings: dict[str, Object] = {}
        # The UIDs of the Jobs that had already ended when they were first listed.
        self.ended_before: set[str] = set()

    def start(self) -> None:
        self.add(JOBS, "", self._on_job)
        self.add(PODS, "", self._on_pod)
        self.add(WARNINGS, "", self._on_warning)

    def _on_job(self, job: Object, gone: bool) -> None:
        if gone:
            self.jobs.pop(job["metadata"]["name"], None)
        else:
            self.jobs[job["metadata"]["name"]] = job
            has_ended = condition(job, "Complete") or condition(job, "Failed")
            if has_ended and not self.watches[JOBS, ""].has_listed:
                self.ended_before.add(job["metadata"]["uid"])
        self.notify()

    def _on_pod(self, pod: Object, gone: bool) -> None:
        self.pods[pod["metadata"]["labels"].get(JOB_UID_LABEL, "")] = pod
        self.notify()

    def _on_warning(self, event: Object, gone: bool) -> None:
        uid = event["involvedObject"].get("uid", "")
        self.warnings[uid] = max(event, self.warnings.get(uid, event), key=event_time)
        self.notify()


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
    cache, give_up_at = _ProbeCache(cluster, options.namespace), time.time() + options.seconds
    seconds = options.seconds + timings.probe_deadline_margin if wait else timings.detached_probe_deadline
    try:
        for probe in probes:
            if refusal := await _create(cluster, options, probe, seconds):
                yield Result(left.pop(probe.name), f"its Job was refused. {refusal}")
        with cache:
            if left:
                cache.start()
            while left:
                await cache.wait_for_answers()
                cache.wake.clear()
                late = wait and time.time() >= give_up_at
                for name, probe in list(left.items()):
                    if result := await _result(cluster, options, cache, probe, late):
                        done.append(left.pop(name).name)
                        yield result
                if not (wait and left):
                    break
                await cache.sleep(give_up_at)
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
    cluster: Cluster, options: ProbeOptions, cache: _ProbeCache, probe: Probe, late: bool
) -> Result | None:
    if (job := cache.jobs.get(probe.name)) is None:
        return Result(probe, f"its Job {probe.name} was deleted.")
    pod = cache.pods.get(job["metadata"]["uid"])
    if pod and (ending := Pod(pod).main_terminated):
        try:
            lines = await tail(
                cluster, LogSource(options.namespace, pod["metadata"]["name"], CONTAINER), MAX_LINES
            )
        except ClusterError as error:
            return Result(probe, f"its pod's log cannot be read. {error}")
        said = " / ".join(line[:200] for line in lines[-3:]) or ending.get("message") or ending.get("reason")
        code = ending["exitCode"]
        return Result(probe, f"it ended with exit code {code}: {said}" if code else "", lines)
    if cause := _why_lost(job, pod, cache):
        return Result(probe, f"its pod cannot run: {cause}")
    reason = _wait_reason(job, pod, cache)
    cause = reason.message.rstrip(".") + "." if reason else _progress(job, pod)
    if "violates PodSecurity" in cause:
        cause += POD_SECURITY_REMEDY
    # A kernel log file that the node lacks is reported as a volume that cannot be mounted.
    if reason and (reason.permanent or "hostPath type check" in cause):
        return Result(probe, cause)
    return Result(probe, f"it did not end in {duration(options.seconds)}: {cause}") if late else None


def _why_lost(job: Object, pod: Object | None, cache: _ProbeCache) -> str | None:
    """Return why the Job will never give an answer, if it or its pod has ended without one."""
    if pod and pod["status"].get("phase") == "Failed":
        return f"{pod['status'].get('reason')}: {pod['status'].get('message')}"
    if pod and "deletionTimestamp" in pod["metadata"]:
        return "it was deleted."
    # Every other failure of a Job also shows in its pod, whose watch may be the slower one.
    if (failed := condition(job, "Failed")).get("reason") == "DeadlineExceeded":
        return str(failed["message"])
    if not pod and job["metadata"]["uid"] in cache.ended_before:
        return "an earlier run's Job has ended, and its pod was deleted with its answer."
    return None


def _wait_reason(job: Object, pod: Object | None, cache: _ProbeCache) -> WaitReason | None:
    warning = cache.warnings.get((pod or job)["metadata"]["uid"])
    if pod is None:
        return create_failure(warning, str, lead="its pod cannot be created") if warning else None
    if pod["status"].get("phase") == "Running":
        return None
    return next(pod_wait_reasons(Pod(pod), [warning] if warning else [], "its pod", str), None)


def _progress(job: Object, pod: Object | None) -> str:
    if pod and pod["status"].get("phase") == "Running":
        return "it was still running."
    if job["spec"].get("suspend"):
        return "its Job is suspended, as Kueue does to one that names no queue."
    return "it has not started." if pod else "its Job has no pod."
