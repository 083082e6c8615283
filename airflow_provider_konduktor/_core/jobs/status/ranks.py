"""A JobSet's pods, as numbered ranks."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar

from airflow_provider_konduktor._core.kube.log_masking import PodSecrets
from airflow_provider_konduktor._core.kube.pod_logs import LogSource
from airflow_provider_konduktor._core.manifests.conventions import (
    ATTEMPT_LABEL,
    CONTAINER,
    JOBSET_NAME_LABEL,
    POD_INDEX,
    Object,
)
from airflow_provider_konduktor._core.pods.termination_message import TerminationMessage

JOBSET = "jobset.sigs.k8s.io/"
OOM_KILLED = "OOMKilled"
OF_THE_DISK = re.compile(r"ephemeral|Usage of EmptyDir volume|low on resource: inodes")


def parse_time(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def condition(item: Object, kind: str) -> Object:
    """The condition of that type, or {}."""
    conditions = item.get("status", {}).get("conditions") or ()
    return next((entry for entry in conditions if entry["type"] == kind), {})


def has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def deletion_requested_at(pod: Object) -> float | None:
    stamp = pod["metadata"].get("deletionTimestamp")
    return parse_time(stamp) - pod["metadata"].get("deletionGracePeriodSeconds", 0) if stamp else None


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


@dataclass(frozen=True)
class Rank:
    number: int
    pod: Object
    gone: bool
    noun: ClassVar[str] = "rank"

    @property
    def uid(self) -> str:
        return str(self.pod["metadata"]["uid"])

    @property
    def group(self) -> str:
        return str(self.pod["metadata"]["labels"][JOBSET + "replicatedjob-name"])

    @property
    def attempt(self) -> int:
        return int(self.pod["metadata"]["labels"].get(ATTEMPT_LABEL, 0))

    @property
    def node(self) -> str | None:
        return self.pod["spec"].get("nodeName") or None

    @property
    def phase(self) -> str:
        return str(self.pod.get("status", {}).get("phase", "Pending"))

    @property
    def leaving(self) -> bool:
        return self.gone or "deletionTimestamp" in self.pod["metadata"]

    @property
    def has_ended(self) -> bool:
        return has_ended(self.pod)

    @property
    def deletion_deadline(self) -> float:
        """When the grace period of a pod that is being deleted ends."""
        return parse_time(self.pod["metadata"]["deletionTimestamp"])

    @property
    def active_at(self) -> float:
        """When one of its containers last started or ended, or else when it was placed."""
        states = (state for container in self.containers for state in container["state"].values())
        stamps = (
            stamp for state in states for key in ("startedAt", "finishedAt") if (stamp := state.get(key))
        )
        return max([self.placed_at or 0, *map(parse_time, stamps)])

    @property
    def disk_eviction(self) -> str | None:
        """The kubelet's words, if it evicted the pod for that. A full node evicts its biggest user."""
        status = self.pod.get("status", {})
        message = " ".join(status.get("message", "").split())
        return message if status.get("reason") == "Evicted" and OF_THE_DISK.search(message) else None

    @property
    def created_at(self) -> float:
        return parse_time(self.pod["metadata"]["creationTimestamp"])

    @property
    def placed_at(self) -> float | None:
        if not self.node:
            return None
        stamp = condition(self.pod, "PodScheduled").get("lastTransitionTime")
        return parse_time(stamp) if stamp else self.created_at

    @property
    def main_container(self) -> str:
        chosen = self.pod["metadata"].get("annotations", {}).get("kubectl.kubernetes.io/default-container")
        names = [each["name"] for each in self.pod["spec"]["containers"]]
        # A webhook may put its own container first.
        return str(CONTAINER if CONTAINER in names else chosen or names[0])

    @property
    def containers(self) -> list[Object]:
        """The status of each container, init containers first."""
        status = self.pod.get("status", {})
        return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]

    @property
    def main_terminated(self) -> Object:
        """How its main container ended, or {}. The pod may live on, for its other containers."""
        states = (each["state"] for each in self.containers if each["name"] == self.main_container)
        return next((state["terminated"] for state in states if "terminated" in state), {})

    @property
    def own_containers(self) -> list[Object]:
        """The status of each container but the sidecars, whose ends do not decide the pod's."""
        sidecars = {
            each["name"] for each in self.pod["spec"].get("initContainers", ()) if each.get("restartPolicy")
        }
        return [each for each in self.containers if each["name"] not in sidecars]

    @property
    def succeeded_despite_oom_kill(self) -> bool:
        """Whether its pod succeeded although the kernel killed one of its processes for lack of memory."""
        endings = (each["state"].get("terminated", {}) for each in self.own_containers)
        return self.phase == "Succeeded" and any(each.get("reason") == OOM_KILLED for each in endings)

    @property
    def succeeded_despite_disruption(self) -> bool:
        """Whether its pod succeeded only because it exited with 0 when it was evicted or preempted."""
        target, ended_at = condition(self.pod, "DisruptionTarget"), self.main_terminated.get("finishedAt", "")
        was_running = target.get("status") == "True" and target["lastTransitionTime"] <= ended_at
        # Our own wrapper exits with 0 only after `run` has ended by itself.
        return self.phase == "Succeeded" and was_running and self.report is None

    @property
    def report(self) -> TerminationMessage | None:
        return TerminationMessage.parse(self.main_terminated.get("message", ""))

    @property
    def stem(self) -> str:
        """How the names of its own Secrets begin."""
        return str(self.pod["metadata"]["labels"][JOBSET_NAME_LABEL])

    def log_source(self, container: str | None = None) -> LogSource:
        metadata = self.pod["metadata"]
        namespace = metadata["namespace"]
        hidden = PodSecrets.of(namespace, self.stem, self.pod)
        return LogSource(namespace, metadata["name"], container or self.main_container, hidden=hidden)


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
            index = _seat(unindexed[first, labels.get(ATTEMPT_LABEL)], Rank(0, pod, gone)) % max(
                group.pods_per_job, 1
            )
        yield Rank(first + int(index), pod, gone)


def _seat(seats: list[Rank], new: Rank) -> int:
    """A pod takes the place of one that was lost before it was made, or else the next."""
    for index, old in enumerate(seats):
        lost_at = deletion_requested_at(old.pod) or (old.active_at if old.phase == "Failed" else math.inf)
        if old.phase != "Succeeded" and old.created_at < new.created_at >= lost_at:
            seats[index] = new
            return index
    seats.append(new)
    return len(seats) - 1


def _age_order(pod: Object) -> tuple[str, str]:
    return pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]
