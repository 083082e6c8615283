"""One JobSet and its pods, kept up to date by the shared watches."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_konduktor.cluster.pool import Cluster
from airflow_provider_konduktor.jobs.outcome import JobRef
from airflow_provider_konduktor.jobs.ranks import belongs
from airflow_provider_konduktor.jobs.state import JobState
from airflow_provider_konduktor.manifests.conventions import JOBSET_NAME_LABEL, Object


class JobView:
    """Sets `wake` at every change. It remembers what has been deleted, since that may be what failed."""

    def __init__(self, cluster: Cluster, ref: JobRef, wake: asyncio.Event) -> None:
        self.ref = ref
        self.trouble: str | None = None
        self.changed = True
        self._cluster = cluster
        self._wake = wake
        self._jobset: tuple[Object, bool] | None = None
        self._pods: dict[str, tuple[Object, bool]] = {}
        self._awaited = {"JobSet", "Pod"}
        self._error: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        jobsets = self._cluster.watch("JobSet", self.ref.namespace)
        pods = self._cluster.watch("Pod", self.ref.namespace, JOBSET_NAME_LABEL)
        with jobsets.subscribe(self.ref.name, self), pods.subscribe(self.ref.name, self):
            yield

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
    def pod_names(self) -> list[str]:
        """The pods that are still there."""
        pods = (pod for pod, gone in self._pods.values() if not gone and belongs(pod, self.ref.uid))
        return [pod["metadata"]["name"] for pod in pods]

    def state(self) -> JobState | None:
        self.changed = False
        return self._jobset and JobState(self._jobset[0], self._pods.values(), gone=self._jobset[1])

    async def find_jobset(self) -> None:
        """Ask the server, since a shared watch may not have heard of a JobSet made a moment ago."""
        jobset = await self._cluster.find("JobSet", self.ref.namespace, self.ref.name, patience=math.inf)
        if jobset and not self._jobset:
            self.seen("JobSet", jobset, gone=False)

    async def refresh_pods(self) -> None:
        """Ask the server, since the watch of pods may lag behind the watch of JobSets."""
        selector = f"{JOBSET_NAME_LABEL}={self.ref.name}"
        pods, _ = await self._cluster.list("Pod", self.ref.namespace, selector, patience=math.inf)
        for pod in pods:
            self.seen("Pod", pod, gone=False)

    def seen(self, kind: str, item: Object, gone: bool) -> None:
        uid = item["metadata"]["uid"]
        if kind == "Pod":
            known = self._pods.get(uid)
            # A list and a watch can cross, and a pod never comes back to life.
            stale = known and (known[1] or (_has_ended(known[0]) and not _has_ended(item)))
            if not stale:
                self._pods[uid] = item, gone
        # Whoever waits by name alone means the next JobSet, not one that is on its way out.
        elif uid == self.ref.uid or (self.ref.uid is None and not _is_leaving(item, gone)):
            self.ref, self._jobset = JobRef.of(item), (item, gone)
        self._touch()

    def in_touch(self, kind: str) -> None:
        self._awaited.discard(kind)
        if not self._awaited:
            self.trouble = None
        self._touch()

    def out_of_touch(self, kind: str, error: Exception, for_good: bool) -> None:
        self._awaited.add(kind)
        self.trouble = self.trouble or str(error)
        if for_good:
            self._error = error
        self._touch()

    def _touch(self) -> None:
        self.changed = True
        self._wake.set()


def _has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _is_leaving(jobset: Object, gone: bool) -> bool:
    return gone or "deletionTimestamp" in jobset["metadata"]
