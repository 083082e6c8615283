"""Cache all the jobs of a namespace for the UI, so that only the first page view makes requests."""

from collections.abc import Mapping
from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.cache import JOBSETS, PODS, WARNINGS, WORKLOADS
from airflow_provider_konduktor._core.jobs.status.kueue import QueuePositions
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.watch_set import Watch, WatchSet

EVENTS = WatchSpec("Event", WARNINGS.keys)
ByKey = Mapping[str, list[Object]]


@dataclass(frozen=True)
class Snapshot:
    """The objects of a namespace at one moment, which any thread may read.

    Attributes:
        workloads: The Workloads by their JobSet's UID, or None if they cannot be watched.
        events: All Events, or None if they were not asked for or cannot be watched.
        outage: The error of a failing watch, which means that the snapshot may be out of date.
    """

    jobsets: ByKey
    pods: ByKey
    warnings: ByKey
    workloads: ByKey | None
    events: ByKey | None
    queue_positions: QueuePositions
    outage: str | None

    def state(self, name: str) -> JobState:
        jobset = self.jobsets[name][-1]
        pods = [(pod, False) for pod in self.pods.get(name, ())]
        workloads = None if self.workloads is None else self.workloads.get(jobset["metadata"]["uid"], ())
        return JobState(jobset, pods, False, workloads, self.warnings.get(name, ()), self.queue_positions)


class NamespaceCache(WatchSet):
    """Keeps the shared informers of one namespace running, and reads their stores."""

    async def snapshot(self, with_events: bool = False) -> Snapshot:
        """Return the namespace's jobs. Raise if they cannot be read, and try again at the next call."""
        specs = (JOBSETS, PODS, WARNINGS, WORKLOADS, *([EVENTS] if with_events else ()))
        watches = {spec: self._running_watch(spec) for spec in specs}
        await self.wait_for_answers()
        found = {
            spec: self.cluster.watch(spec, self.namespace).by_key()
            for spec, watch in watches.items()
            if watch.has_listed and not watch.is_fatal
        }
        queued = [workload for of_job in found.get(WORKLOADS, {}).values() for workload in of_job]
        return Snapshot(
            found.get(JOBSETS, {}),
            found.get(PODS, {}),
            found.get(WARNINGS, {}),
            found.get(WORKLOADS),
            found.get(EVENTS),
            QueuePositions(queued),
            self.outage,
        )

    def _running_watch(self, spec: WatchSpec) -> Watch:
        if (watch := self.watches.get((spec, ""))) and watch.is_fatal:
            self.watches.pop((spec, "")).subscription.close()
        return self.add(spec, "", optional=spec not in (JOBSETS, PODS))
