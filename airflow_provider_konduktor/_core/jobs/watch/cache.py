"""One JobSet and what belongs to it, kept up to date by the shared watches."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from airflow_provider_konduktor._core.jobs.status.kueue import JOB_UID_LABEL, QueuePositions, may_be_queued
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.ranks import belongs, updated
from airflow_provider_konduktor._core.jobs.status.state import PENDING, JobState
from airflow_provider_konduktor._core.jobs.status.warning_events import IN_THE_STATUS
from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import JOBSET_NAME_LABEL, Object
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


def _label(name: str) -> Callable[[Object], list[str]]:
    return lambda item: [item["metadata"]["labels"][name]]


def _stems(event: Object) -> list[str]:
    """An event has no labels, but the names of a JobSet's Jobs and pods begin with its own."""
    parts = event["involvedObject"].get("name", "").split("-")
    return ["-".join(parts[: count + 1]) for count in range(len(parts))]


JOBSETS = WatchSpec.by_name("JobSet")
PODS = WatchSpec(
    "Pod",
    _label(JOBSET_NAME_LABEL),
    labels=JOBSET_NAME_LABEL,
    only=lambda name: {"labels": f"{JOBSET_NAME_LABEL}={name}"},
)
# These only explain, so a job is followed even where they cannot be read. Its place in a queue needs all.
WORKLOADS = WatchSpec("Workload", _label(JOB_UID_LABEL), labels=JOB_UID_LABEL)
ALL_WARNINGS = WatchSpec("Event", _stems, fields="type=Warning")
# Those that are left out are also most of what other people's pods cause.
WARNINGS = replace(ALL_WARNINGS, fields=",reason!=".join((ALL_WARNINGS.fields, *IN_THE_STATUS)))


class JobCache:
    """Sets `wake` at every change. It remembers what has been deleted, since that may be what failed.

    Attributes:
        trouble: Why the JobSet and its pods are not being heard of, while they are not.
        unreadable: By kind, the error that ended the watch of Workloads or Events.
    """

    def __init__(self, cluster: Cluster, ref: JobRef, wake: asyncio.Event) -> None:
        self.ref = ref
        self.trouble: str | None = None
        self.unreadable: dict[str, Exception] = {}
        self.changed = True
        self._cluster = cluster
        self._wake = wake
        self._subscriptions = ExitStack()
        self._jobset: tuple[Object, bool] | None = None
        self._pods: dict[str, tuple[Object, bool]] = {}
        self._extras: dict[str, dict[str, Object]] = {}
        self._versions: dict[str, int] = {}
        # The objects of which the server, when asked, gave a version that their watch has yet to reach.
        self._ahead: set[str] = set()
        self._awaited: set[str] = set()
        self._error: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._subscriptions:
            self._subscribe(JOBSETS, self.ref.name)
            self._subscribe(PODS, self.ref.name)
            yield

    def widen(self, state: JobState) -> None:
        """Also watch what may explain a wait, once there is one."""
        queued = may_be_queued(state.jobset)
        for subject, key, wanted in (
            (WORKLOADS, state.jobset["metadata"]["uid"], queued),
            (WARNINGS, self.ref.name, state.phase == PENDING or (queued and not state.ranks)),
        ):
            if wanted and subject.kind not in self._extras:
                self._extras[subject.kind] = {}
                self._subscribe(subject, key)

    def _subscribe(self, subject: WatchSpec, key: str) -> None:
        self._awaited.add(subject.kind)
        self._subscriptions.enter_context(self._cluster.subscribe(subject, self.ref.namespace, key, self))

    @property
    def is_current(self) -> bool:
        """Raises the error that ended a watch for good, if one has."""
        if self._error:
            raise self._error
        return not self._awaited

    @property
    def exists(self) -> bool:
        return self._jobset is not None and not self._jobset[1]

    @property
    def pods(self) -> list[Object]:
        """Those that are still there."""
        return [pod for pod, gone in self._pods.values() if not gone and belongs(pod, self.ref.uid)]

    def state(self) -> JobState | None:
        self.changed = False
        if self._jobset is None:
            return None
        readable = WORKLOADS.kind in self._extras.keys() - self.unreadable.keys() - self._awaited
        workloads = self._extras[WORKLOADS.kind].values() if readable else None
        warnings = self._extras.get(WARNINGS.kind, {}).values()
        lines = (
            self._cluster.watch(WORKLOADS, self.ref.namespace).digest(QueuePositions) if readable else None
        )
        return JobState(self._jobset[0], self._pods.values(), self._jobset[1], workloads, warnings, lines)

    async def refresh_jobset(self) -> None:
        """Ask the server, since a watch may lag, or may have gone silent."""
        known = self._jobset
        jobset = await self._cluster.find("JobSet", self.ref.namespace, self.ref.name, retry_timeout=math.inf)
        if jobset and jobset["metadata"]["uid"] == self.ref.uid:
            self._answered("JobSet", jobset)
        # If the watch has spoken meanwhile, it will also tell how the JobSet ended.
        elif known and self._jobset is known:
            self.seen("JobSet", known[0], gone=True)

    async def refresh_pods(self) -> None:
        selector = f"{JOBSET_NAME_LABEL}={self.ref.name}"
        before = dict(self._pods)
        pods, _ = await self._cluster.list("Pod", self.ref.namespace, selector, retry_timeout=math.inf)
        for pod in pods:
            before.pop(pod["metadata"]["uid"], None)
            self._answered("Pod", pod)
        for uid in before:
            self.seen("Pod", self._pods[uid][0], gone=True)

    async def refresh_workloads(self) -> None:
        if WORKLOADS.kind in self._extras.keys() - self.unreadable.keys():
            selector = f"{JOB_UID_LABEL}={self.ref.uid}"
            with suppress(ClusterError):
                found, _ = await self._cluster.list(
                    WORKLOADS.kind, self.ref.namespace, selector, timings.workload_retry_timeout
                )
                self._extras[WORKLOADS.kind] = {item["metadata"]["uid"]: item for item in found}
                self._touch()

    def _answered(self, kind: str, item: Object) -> None:
        uid = item["metadata"]["uid"]
        if _version(item) > self._versions.get(uid, 0):
            self.seen(kind, item, gone=False)
            self._ahead.add(uid)

    def seen(self, kind: str, item: Object, gone: bool) -> None:
        uid = item["metadata"]["uid"]
        if kind in self._extras:
            self._extras[kind][uid] = item
            if gone:
                del self._extras[kind][uid]
            self._touch()
        elif gone or uid not in self._ahead or _version(item) >= self._versions[uid]:
            self._ahead.discard(uid)
            self._versions[uid] = _version(item)
            self._keep(kind, item, gone)

    def _keep(self, kind: str, item: Object, gone: bool) -> None:
        uid = item["metadata"]["uid"]
        if kind == "Pod":
            known, known_gone = self._pods.get(uid, (item, False))
            self._pods[uid] = updated(known, item), gone or known_gone
        # Whoever waits by name alone means the next JobSet, not one that is on its way out.
        elif uid == self.ref.uid or (self.ref.uid is None and not _is_leaving(item, gone)):
            self.ref, self._jobset = JobRef.of(item), (item, gone)
        self._touch()

    def on_synced(self, kind: str) -> None:
        self._awaited.discard(kind)
        self.unreadable.pop(kind, None)
        if self._awaited <= self._extras.keys():
            self.trouble = None
        self._touch()

    def on_error(self, kind: str, error: Exception, fatal: bool) -> None:
        if kind in self._extras:
            self._awaited.discard(kind)
            self.unreadable[kind] = error
        else:
            self._awaited.add(kind)
            self.trouble = self.trouble or str(error)
            if fatal:
                self._error = error
        self._touch()

    def _touch(self) -> None:
        self.changed = True
        self._wake.set()


def _version(item: Object) -> int:
    """Those of one object can be compared (KEP-5504)."""
    return int(item["metadata"]["resourceVersion"])


def _is_leaving(jobset: Object, gone: bool) -> bool:
    return gone or "deletionTimestamp" in jobset["metadata"]
