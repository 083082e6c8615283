"""A JobSet's pods, as numbered ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import (
    ATTEMPT_LABEL,
    JOBSET_NAME_LABEL,
    POD_INDEX,
    Object,
)
from airflow_provider_konduktor._core.pods.pod import OOM_KILLED, Pod, deletion_requested_at, has_ended

JOBSET = "jobset.sigs.k8s.io/"


def updated(known: Object, seen: Object) -> Object:
    """What is known of a pod, once it has been seen again."""
    # A list and a watch can cross, and a pod never comes back to life.
    if has_ended(known) and not has_ended(seen):
        return known
    # The kubelet's own last delete dates the deletion anew, to after the pod has ended.
    if (told := deletion_requested_at(known)) and (stamp := seen["metadata"].get("deletionTimestamp")):
        return seen | {
            "metadata": seen["metadata"] | {"deletionGracePeriodSeconds": parse_time(stamp) - told}
        }
    return seen


def belongs(pod: Object, jobset_uid: str | None) -> bool:
    """An earlier JobSet of the same name may have left pods."""
    return bool(pod["metadata"]["labels"].get(JOBSET + "jobset-uid") == jobset_uid)


@dataclass(frozen=True)
class ReplicatedJob:
    """One replicated job."""

    first_rank: int
    replicas: int
    pods_per_job: int
    pods_at_once: int
    pod_spec: Object
    # The groups that it waits for, each with Ready or Complete.
    depends_on: dict[str, str]
    time_limit: int | None


def groups_of(jobset: Object) -> dict[str, ReplicatedJob]:
    groups: dict[str, ReplicatedJob] = {}
    first_rank = 0
    in_order = jobset["spec"].get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
    for entry in jobset["spec"].get("replicatedJobs", ()):
        job, replicas = entry["template"]["spec"], entry.get("replicas", 1)
        parallelism = job.get("parallelism", 1)
        pods = job.get("completions", parallelism)
        at_once = replicas * min(parallelism, pods)
        earlier = dict.fromkeys(groups if in_order else (), "Ready")
        earlier |= {each["name"]: each["status"] for each in entry.get("dependsOn", ())}
        pod, limit = job["template"].get("spec", {}), job.get("activeDeadlineSeconds")
        groups[entry["name"]] = ReplicatedJob(first_rank, replicas, pods, at_once, pod, earlier, limit)
        first_rank += replicas * pods
    return groups


class Rank(Pod):
    """A pod of a JobSet. Its `number` is its rank."""

    noun = "rank"

    @property
    def group(self) -> str:
        return str(self.item["metadata"]["labels"][JOBSET + "replicatedjob-name"])

    @property
    def attempt(self) -> int:
        return int(self.item["metadata"]["labels"].get(ATTEMPT_LABEL, 0))

    @property
    def succeeded_despite_oom_kill(self) -> bool:
        """Whether its pod succeeded although the kernel killed one of its processes for lack of memory."""
        endings = (each["state"].get("terminated", {}) for each in self.own_containers)
        return self.phase == "Succeeded" and any(each.get("reason") == OOM_KILLED for each in endings)

    @property
    def succeeded_despite_disruption(self) -> bool:
        """Whether its pod succeeded only because it exited with 0 when it was evicted or preempted."""
        target, ended_at = (
            condition(self.item, "DisruptionTarget"),
            self.main_terminated.get("finishedAt", ""),
        )
        was_running = target.get("status") == "True" and target["lastTransitionTime"] <= ended_at
        # Our own wrapper exits with 0 only after `run` has ended by itself.
        return self.phase == "Succeeded" and was_running and self.report is None

    @property
    def secret_prefix(self) -> str:
        return str(self.item["metadata"]["labels"][JOBSET_NAME_LABEL])


def number_pods(groups: dict[str, ReplicatedJob], pods: Iterable[tuple[Object, bool]]) -> Iterator[Rank]:
    """Ranks follow the manifest's order. Pods of a Job that is not Indexed follow their creation."""
    unindexed: defaultdict[tuple[int, str], list[Rank]] = defaultdict(list)
    for pod, gone in sorted(pods, key=lambda entry: _age_order(entry[0])):
        labels = pod["metadata"]["labels"]
        if (group := groups.get(labels.get(JOBSET + "replicatedjob-name"))) is None:
            continue
        first = group.first_rank + int(labels.get(JOBSET + "job-index", 0)) * group.pods_per_job
        index = pod["metadata"].get("annotations", {}).get(POD_INDEX)
        if index is None:
            index = _seat(unindexed[first, labels.get(ATTEMPT_LABEL)], Rank(pod, gone)) % max(
                group.pods_per_job, 1
            )
        yield Rank(pod, gone, first + int(index))


def _seat(seats: list[Rank], new: Rank) -> int:
    """A pod takes the place of one that was lost before it was made, or else the next."""
    for index, old in enumerate(seats):
        lost_at = deletion_requested_at(old.item) or (old.active_at if old.phase == "Failed" else math.inf)
        if old.phase != "Succeeded" and old.created_at < new.created_at >= lost_at:
            seats[index] = new
            return index
    seats.append(new)
    return len(seats) - 1


def _age_order(pod: Object) -> tuple[str, str]:
    return pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]
