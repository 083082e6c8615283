"""Number a JobSet's pods as ranks. A "group" here is one of the JobSet's replicated jobs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors
from airflow_provider_konduktor._core.jobs.status.work_queue import Item, parse_items
from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import ATTEMPT_LABEL, Object
from airflow_provider_konduktor._core.manifests.identity import JOB_UID_LABEL
from airflow_provider_konduktor._core.pods.pod import OOM_KILLED, Pod, deletion_requested_at, has_ended

JOBSET = "jobset.sigs.k8s.io/"
JOBSET_UID_LABEL = JOBSET + "jobset-uid"


def merge_update(known: Object, seen: Object) -> Object:
    """Return what to store for a pod that was `known` and has been `seen` again."""
    # A list and a watch can deliver out of order, and a pod that has ended never runs again.
    if has_ended(known) and not has_ended(seen):
        return known
    # A power cut can erase a termination message, and the kubelet then reports the container without it.
    if has_ended(seen) and Pod(known).report and not Pod(seen).report:
        seen = _with_main_status_of(Pod(known), seen)
    # The kubelet's final delete resets the deletion's time to after the pod's end. Keep the original time.
    requested_at, stamp = deletion_requested_at(known), seen["metadata"].get("deletionTimestamp")
    if requested_at and stamp:
        grace = parse_time(stamp) - requested_at
        return seen | {"metadata": seen["metadata"] | {"deletionGracePeriodSeconds": grace}}
    return seen


def _with_main_status_of(known: Pod, seen: Object) -> Object:
    name = known.main_container
    main = [status for status in known.containers if status["name"] == name]
    others = [status for status in seen["status"].get("containerStatuses", ()) if status["name"] != name]
    return seen | {"status": seen["status"] | {"containerStatuses": [*main, *others]}}


def belongs_to(pod: Object, job_uid: str | None) -> bool:
    """Return whether the pod is of one of this job's JobSets.

    An earlier job of that name may have left pods.
    """
    labels = pod["metadata"]["labels"]
    return job_uid in (None, labels.get(JOBSET_UID_LABEL), labels.get(JOB_UID_LABEL))


@dataclass(frozen=True)
class ReplicatedJob:
    """One entry of a JobSet's `replicatedJobs`.

    Attributes:
        pods_at_once: How many pods its Jobs run in parallel, in total.
        depends_on: The replicated jobs that it waits for, each with the status Ready or Complete.
        time_limit: The `activeDeadlineSeconds` of its Jobs.
        fails_with_any_pod: Whether its Jobs never run a failed pod again.
    """

    first_rank: int
    replicas: int
    pods_per_job: int
    pods_at_once: int
    pod_spec: Object
    depends_on: dict[str, str]
    time_limit: int | None
    fails_with_any_pod: bool


def groups_of(jobset: Object) -> dict[str, ReplicatedJob]:
    """Return the JobSet's replicated jobs by name, in the manifest's order."""
    groups: dict[str, ReplicatedJob] = {}
    first_rank = 0
    in_order = jobset["spec"].get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
    for entry in jobset["spec"].get("replicatedJobs", ()):
        job, replicas = entry["template"]["spec"], entry.get("replicas", 1)
        parallelism = job.get("parallelism", 1)
        pods = job.get("completions", parallelism)
        at_once = replicas * min(parallelism, pods)
        depends_on = dict.fromkeys(groups if in_order else (), "Ready")
        depends_on |= {other["name"]: other["status"] for other in entry.get("dependsOn", ())}
        spec, limit = job["template"].get("spec", {}), job.get("activeDeadlineSeconds")
        is_strict = job.get("backoffLimit") == 0
        groups[entry["name"]] = ReplicatedJob(
            first_rank, replicas, pods, at_once, spec, depends_on, limit, is_strict
        )
        first_rank += replicas * pods
    return groups


def expected_groups(
    groups: dict[str, ReplicatedJob], job_counts: Iterable[Object], with_pods: set[str]
) -> list[ReplicatedJob]:
    """Return the replicated jobs that should have pods, because they wait for no other.

    `job_counts` is the JobSet's `replicatedJobsStatus`.
    """
    counts = {entry["name"]: entry for entry in job_counts}

    def has_reached(name: str, status: str) -> bool:
        keys = ("succeeded",) if status == "Complete" else ("ready", "succeeded", "failed")
        return bool(sum(counts.get(name, {}).get(key, 0) for key in keys) >= groups[name].replicas)

    return [
        group
        for name, group in groups.items()
        if name in with_pods or all(has_reached(*dependency) for dependency in group.depends_on.items())
    ]


@dataclass(frozen=True)
class Rank(Pod):
    """A pod of a JobSet. Its `number` is its rank, or in a work queue its item.

    Attributes:
        first_attempt: The number of its JobSet's first attempt.
        earlier_attempts: How often its item ran in earlier JobSets.
        earlier_failures: How many of those runs count against max_restarts.
    """

    first_attempt: int = 0
    earlier_attempts: int = 0
    earlier_failures: int = 0
    noun: ClassVar[str] = "rank"

    @property
    def group(self) -> str:
        return str(self.item["metadata"]["labels"][JOBSET + "replicatedjob-name"])

    @property
    def attempt(self) -> int:
        return self.first_attempt + int(self.item["metadata"]["labels"].get(ATTEMPT_LABEL, 0))

    @property
    def item_attempt(self) -> int:
        """Return how often the pod's item ran before, which is 0 outside a work queue."""
        in_this_jobset = self._count(conventions.ITEM_FAILURES) + self._count(conventions.ITEM_DISRUPTIONS)
        return self.earlier_attempts + in_this_jobset

    @property
    def item_failures(self) -> int:
        """Return how many earlier runs of the pod's item count against max_restarts."""
        return self.earlier_failures + self._count(conventions.ITEM_FAILURES)

    def _count(self, annotation: str) -> int:
        return int(self.item["metadata"].get("annotations", {}).get(annotation, 0))

    @property
    def peer_silent_since(self) -> float | None:
        """Return since when the rank's readiness probe has said that another rank does not answer it."""
        probes = (each.get("readinessProbe", {}) for each in self.item["spec"]["containers"])
        has_probe = any(conventions.PEER_SILENT in str(probe) for probe in probes)
        is_running = self.phase == "Running" and not (self.main_terminated or self.marked_lost_at)
        since = self.unready_since if has_probe and is_running else None
        # Every pod is unready for a moment after it starts.
        return since if since and since > self.active_at else None

    @property
    def was_oom_killed(self) -> bool:
        """Return whether the main container has ended after an OOM kill, with whatever exit code."""
        return self.main_terminated.get("reason") == OOM_KILLED

    @property
    def succeeded_despite_oom_kill(self) -> bool:
        """Return whether the pod succeeded although the kernel's OOM killer ended one of its processes."""
        reasons = (status["state"].get("terminated", {}).get("reason") for status in self.own_containers)
        return self.phase == "Succeeded" and OOM_KILLED in reasons

    @property
    def succeeded_despite_disruption(self) -> bool:
        """Return whether the pod succeeded only because it exited with 0 when it was evicted or preempted."""
        target = condition(self.item, "DisruptionTarget")
        ended_at = self.main_terminated.get("finishedAt", "")
        was_running = target.get("status") == "True" and target["lastTransitionTime"] <= ended_at
        # Our entrypoint writes a termination message, and exits with 0 only if `run` ended by itself.
        return self.phase == "Succeeded" and was_running and self.report is None

    @property
    def secret_prefix(self) -> str:
        return str(self.item["metadata"]["labels"][conventions.JOBSET_NAME_LABEL])


def number_pods(
    groups: dict[str, ReplicatedJob],
    pods: Iterable[tuple[Object, bool]],
    jobset_uid: str,
    earlier: Predecessors | None,
) -> Iterator[Rank]:
    """Yield the JobSet's own pods as ranks, oldest first.

    Rank numbers follow the manifest's order. The pods of a Job that is not Indexed are numbered by age.
    """
    unindexed: defaultdict[tuple[int, str], list[Rank]] = defaultdict(list)
    own = (
        Rank(pod, gone) for pod, gone in pods if pod["metadata"]["labels"].get(JOBSET_UID_LABEL) == jobset_uid
    )
    first_attempt = earlier.replacement.next_attempt if earlier else 0
    items = parse_items(earlier.queue.items) if earlier and earlier.queue else ()
    for pod in sorted(own, key=lambda pod: (pod.item["metadata"]["creationTimestamp"], pod.name)):
        labels = pod.item["metadata"]["labels"]
        if (group := groups.get(labels.get(JOBSET + "replicatedjob-name"))) is None:
            continue
        first = group.first_rank + int(labels.get(JOBSET + "job-index", 0)) * group.pods_per_job
        index = pod.item["metadata"].get("annotations", {}).get(conventions.POD_INDEX)
        if index is None:
            slots = unindexed[first, labels.get(ATTEMPT_LABEL)]
            index = _assign_slot(slots, pod) % max(group.pods_per_job, 1)
        item = items[int(index)] if items else Item(first + int(index))
        yield Rank(pod.item, pod.gone, item.number, first_attempt, item.attempts, item.failures)


def _assign_slot(slots: list[Rank], new: Rank) -> int:
    """Put a pod in the slot of one that was lost before its creation, or in a new slot. Return the index."""
    for index, old in enumerate(slots):
        lost_at = deletion_requested_at(old.item) or (old.active_at if old.phase == "Failed" else math.inf)
        if old.phase != "Succeeded" and new.created_at > old.created_at and new.created_at >= lost_at:
            slots[index] = new
            return index
    slots.append(new)
    return len(slots) - 1
