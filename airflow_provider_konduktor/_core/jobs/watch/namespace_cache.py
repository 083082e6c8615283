"""All the jobs of a namespace, kept up to date so that only the first look costs a request."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.status.kueue import QueuePositions
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.cache import JOBSETS, PODS, WARNINGS, WORKLOADS
from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object

EVENTS = WatchSpec("Event", WARNINGS.keys)
ByKey = Mapping[str, list[Object]]


@dataclass(frozen=True)
class Snapshot:
    """Any thread may read it. `workloads` and `events` are None where they are not, or cannot be, watched.

    Attributes:
        trouble: Why it may be out of date.
    """

    jobsets: ByKey
    pods: ByKey
    warnings: ByKey
    workloads: ByKey | None
    events: ByKey | None
    lines: QueuePositions
    trouble: str | None

    def state(self, name: str) -> JobState:
        jobset = self.jobsets[name][-1]
        pods = [(pod, False) for pod in self.pods.get(name, ())]
        workloads = None if self.workloads is None else self.workloads.get(jobset["metadata"]["uid"], ())
        return JobState(jobset, pods, False, workloads, self.warnings.get(name, ()), self.lines)


class NamespaceCache:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._feeds: dict[WatchSpec, _Feed] = {}

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()

    async def snapshot(self, with_events: bool = False) -> Snapshot:
        """Raises the error that keeps it from the JobSets or their pods. The next call tries again."""
        subjects = (JOBSETS, PODS, WARNINGS, WORKLOADS, *([EVENTS] if with_events else ()))
        feeds = [self._feed(subject) for subject in subjects]
        for feed in feeds:
            await feed.answered.wait()
        for feed in feeds[:2]:
            if feed.error and (feed.has_ended or not feed.has_listed):
                raise feed.error
        found = {subject: feed.by_key() for subject, feed in zip(subjects, feeds, strict=True)}
        queued = [each for listed in (found[WORKLOADS] or {}).values() for each in listed]
        return Snapshot(
            found[JOBSETS] or {},
            found[PODS] or {},
            found[WARNINGS] or {},
            found[WORKLOADS],
            found.get(EVENTS),
            QueuePositions(queued),
            next((str(feed.error) for feed in feeds[:2] if feed.error), None),
        )

    def _feed(self, subject: WatchSpec) -> "_Feed":
        if subject not in self._feeds:
            self._feeds[subject] = _Feed(self._cluster, subject, self._namespace)
        self._feeds[subject].keep_going()
        return self._feeds[subject]


class _Feed:
    """Keeps one shared watch running, and reads what that holds."""

    def __init__(self, cluster: Cluster, subject: WatchSpec, namespace: str) -> None:
        self.answered = asyncio.Event()
        self.error: Exception | None = None
        self.has_listed = False
        self.has_ended = True
        self._subject = subject
        self._watch = cluster.watch(subject, namespace)
        self._subscription = ExitStack()

    def keep_going(self) -> None:
        if self.has_ended:
            self.close()
            self.answered.clear()
            self.has_listed = self.has_ended = False
            self._subscription.enter_context(self._watch.subscribe("", self))

    def close(self) -> None:
        self._subscription.close()

    def by_key(self) -> ByKey | None:
        return self._watch.digest(self._grouped) if self.has_listed and not self.has_ended else None

    def _grouped(self, items: Collection[Object]) -> ByKey:
        grouped = defaultdict(list)
        for item in items:
            for key in self._subject.keys(item):
                grouped[key].append(item)
        return dict(grouped)

    def seen(self, kind: str, item: Object, gone: bool) -> None:
        """The watch keeps it."""

    def on_synced(self, kind: str) -> None:
        self.error, self.has_listed = None, True
        self.answered.set()

    def on_error(self, kind: str, error: Exception, fatal: bool) -> None:
        self.error, self.has_ended = error, fatal
        self.answered.set()
