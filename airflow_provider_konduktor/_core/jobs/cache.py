"""Keep one JobSet, its pods, its Workload and its Warning Events up to date."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

from airflow_provider_konduktor._core.jobs.status.kueue import JOB_UID_LABEL, QueuePositions, may_be_queued
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.ranks import belongs_to, merge_update
from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors
from airflow_provider_konduktor._core.jobs.status.state import PENDING, JobState
from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import JOBSET_NAME_LABEL, Object
from airflow_provider_konduktor._core.manifests.identity import REPLACEMENT_ANNOTATION
from airflow_provider_konduktor._core.monitor.pod_cache import PodCache
from airflow_provider_konduktor._core.monitor.watch_set import WARNING_EVENTS, Watch, store
from airflow_provider_konduktor._core.pods.warning_events import PROBE_FAILED, REASONS_IN_POD_STATUS
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


def _by_label(name: str) -> Callable[[Object], list[str]]:
    return lambda item: [item["metadata"]["labels"][name]]


JOBSETS = WatchSpec.by_name("JobSet")
PODS = WatchSpec(
    "Pod",
    _by_label(JOBSET_NAME_LABEL),
    labels=JOBSET_NAME_LABEL,
    selectors_for=lambda name: {"labels": f"{JOBSET_NAME_LABEL}={name}"},
)
# Every Workload of the namespace is watched, since a job's position in its queue depends on the others.
WORKLOADS = WatchSpec("Workload", _by_label(JOB_UID_LABEL), labels=JOB_UID_LABEL)
# The API server filters out the reasons that we do not use. They are most of the Events of a busy namespace.
_UNUSED_REASONS = "".join(f",reason!={reason}" for reason in (*REASONS_IN_POD_STATUS, PROBE_FAILED))
WARNINGS = replace(WARNING_EVENTS, fields=WARNING_EVENTS.fields + _UNUSED_REASONS)


class JobCache(PodCache):
    """The objects of one job. It keeps deleted pods too, since a deleted pod may be the one that failed.

    Workloads and Events are optional: they only add detail to the log, and are watched only once a job waits.
    """

    kind = "JobSet"

    def __init__(self, cluster: Cluster, ref: JobRef) -> None:
        super().__init__(cluster, ref.namespace)
        self.ref = ref
        self.name = ref.name
        self._jobset: tuple[Object, bool] | None = None
        self._pods: dict[str, tuple[Object, bool]] = {}
        self._workloads: dict[str, Object] = {}
        self._warnings: dict[str, Object] = {}
        self._workload_watch: Watch | None = None
        self._versions: dict[str, int] = {}
        # The UIDs for which a direct read returned a newer version than their watch has delivered so far.
        self._ahead_of_watch: set[str] = set()

    def __enter__(self) -> Self:
        self.add(JOBSETS, self.name, partial(self.on_object, "JobSet"))
        self.add(PODS, self.name, partial(self.on_object, "Pod"))
        return self

    def watch_wait_reasons(self, state: JobState) -> None:
        """Start the optional watches that could explain why this job waits."""
        queued = may_be_queued(state.jobset)
        if queued:
            uid, on_workload = state.jobset_uid, partial(self._keep_in, self._workloads)
            self._workload_watch = self.add(WORKLOADS, uid, on_workload, optional=True)
        if state.phase == PENDING or (queued and not state.ranks):
            self.add(WARNINGS, self.name, partial(self._keep_in, self._warnings), optional=True)

    @property
    def unreadable(self) -> dict[str, Exception]:
        """Return the error of each optional watch that is failing, by kind."""
        optional = ((spec.kind, watch) for (spec, _), watch in self.watches.items() if watch.optional)
        return {kind: watch.error for kind, watch in optional if watch.error}

    @property
    def exists(self) -> bool:
        return self._jobset is not None and not self._jobset[1]

    @property
    def pods(self) -> list[Object]:
        return [pod for pod, gone in self._pods.values() if not gone and belongs_to(pod, self.ref.uid)]

    def state(self) -> JobState | None:
        """Return the job's state, or None if its JobSet was never seen, and reset `changed`."""
        self.changed = False
        if self._jobset is None:
            return None
        workloads = positions = None
        if self._workload_watch and self._workload_watch.is_synced:
            uid = self._jobset[0]["metadata"]["uid"]
            workloads = [
                item for item in self._workloads.values() if item["metadata"]["labels"][JOB_UID_LABEL] == uid
            ]
            positions = self.cluster.watch(WORKLOADS, self.namespace).derive(QueuePositions)
        jobset, gone = self._jobset
        return JobState(jobset, self._pods.values(), gone, workloads, self._warnings.values(), positions)

    async def refresh_jobset(self) -> None:
        """Read the JobSet from the API server, since its watch may lag or may have gone silent."""
        known = self._jobset
        jobset = await self.cluster.find("JobSet", self.namespace, self.name, retry_timeout=math.inf)
        if jobset and self.ref.uid and self.ref.matches(jobset):
            self._on_read("JobSet", jobset)
        # If the watch delivered something during the read, it will also deliver the JobSet's last state.
        elif known and self._jobset is known:
            self.on_object("JobSet", known[0], gone=True)

    async def refresh_pods(self) -> None:
        """List the pods from the API server, and mark those that are missing as gone."""
        missing = set(self._pods)
        selector = f"{JOBSET_NAME_LABEL}={self.name}"
        pods, _ = await self.cluster.list("Pod", self.namespace, selector, retry_timeout=math.inf)
        for pod in pods:
            missing.discard(pod["metadata"]["uid"])
            self._on_read("Pod", pod)
        for uid in missing:
            self.on_object("Pod", self._pods[uid][0], gone=True)

    async def refresh_workloads(self) -> None:
        if self._jobset and self._workload_watch and not self._workload_watch.error:
            selector, timeout = (
                f"{JOB_UID_LABEL}={self._jobset[0]['metadata']['uid']}",
                timings.workload_retry_timeout,
            )
            with suppress(ClusterError):
                found, _ = await self.cluster.list("Workload", self.namespace, selector, timeout)
                self._workloads.clear()
                self._workloads.update({item["metadata"]["uid"]: item for item in found})
                self.notify()

    def on_object(self, kind: str, item: Object, gone: bool) -> None:
        """Keep a JobSet or a pod, unless a direct read has already returned a newer version of it."""
        uid = item["metadata"]["uid"]
        if not gone and uid in self._ahead_of_watch and _version(item) < self._versions[uid]:
            return
        self._ahead_of_watch.discard(uid)
        self._versions[uid] = _version(item)
        if kind == "Pod":
            known, was_gone = self._pods.get(uid, (item, False))
            self._pods[uid] = merge_update(known, item), gone or was_gone
        # A wait by name alone is for the next JobSet, and not for one that is being deleted.
        elif self.ref.matches(item) and (self.ref.uid or not (gone or is_terminating(item))):
            self._keep_jobset(item, gone)
        self.notify()

    def _keep_jobset(self, item: Object, gone: bool) -> None:
        known, was_gone = self._jobset or (item, False)
        if known["metadata"]["uid"] == item["metadata"]["uid"]:
            self.ref, self._jobset = JobRef.of(item), (item, gone or was_gone)
        # The watch may still deliver a JobSet after a direct read has found the one that replaced it.
        elif _predecessor_count(item) > _predecessor_count(known):
            self._jobset = item, gone

    def abandon_replacement(self) -> None:
        """Record that the deleted JobSet will have no successor, because the job was stopped."""
        if self._jobset:
            metadata = self._jobset[0]["metadata"]
            annotations = {
                key: text for key, text in metadata["annotations"].items() if key != REPLACEMENT_ANNOTATION
            }
            self._jobset = self._jobset[0] | {"metadata": metadata | {"annotations": annotations}}, True
            self.notify()

    def _on_read(self, kind: str, item: Object) -> None:
        uid = item["metadata"]["uid"]
        if _version(item) > self._versions.get(uid, 0):
            self.on_object(kind, item, gone=False)
            self._ahead_of_watch.add(uid)

    def _keep_in(self, by_uid: dict[str, Object], item: Object, gone: bool) -> None:
        store(by_uid, item, gone)
        self.notify()


def _predecessor_count(jobset: Object) -> int:
    return earlier.count if (earlier := Predecessors.of(jobset)) else 0


def _version(item: Object) -> int:
    """Return the resourceVersion as a number. KEP-5504 allows comparing two versions of one object."""
    return int(item["metadata"]["resourceVersion"])
