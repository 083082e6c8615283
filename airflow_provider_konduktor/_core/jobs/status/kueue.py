"""Read a job's Kueue Workload: whether it is admitted, why it is not, and its position in its queue."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object, containers

JOB_UID_LABEL = "kueue.x-k8s.io/job-uid"
# Each of these messages means that a flavor cannot take the job, however much quota becomes free.
FLAVOR_NEVER_FITS = re.compile(
    r"insufficient quota for \S+ in flavor ([^\s,]+),.*?> maximum capacity \([^)]*\)"
    r"|untolerated taint \{.*?\} in flavor ([^\s,;]+)"
    r"|flavor (\S+) doesn't match node affinity"
)
FLAVOR_IS_FULL = re.compile(r"insufficient unused quota for \S+ in flavor ([^\s,]+), \S+ more needed")
PLACEMENT_KEYS = ("nodeSelector", "affinity", "tolerations", "resources", "resourceClaims", "overhead")


def may_be_queued(jobset: Object) -> bool:
    """Return whether Kueue may be managing the JobSet.

    Kueue can be configured to manage a JobSet that names no queue. The only sign is then a suspension.
    """
    names_queue = QUEUE_LABEL in jobset["metadata"].get("labels", {})
    return bool(names_queue or jobset["spec"].get("suspend") or condition(jobset, "Suspended"))


@dataclass(frozen=True)
class Workload:
    """A Kueue Workload as it was last seen."""

    item: Object

    @classmethod
    def latest(cls, items: Iterable[Object]) -> "Workload | None":
        """Return a job's current Workload. Kueue replaces a Workload that is out of sync with its job."""
        current = (cls(item) for item in items if condition(item, "Finished").get("reason") != "OutOfSync")
        return max(current, key=lambda workload: workload.created_at, default=None)

    @property
    def queue(self) -> str:
        return str(self.item["spec"].get("queueName", ""))

    @property
    def created_at(self) -> float:
        return parse_time(self.item["metadata"]["creationTimestamp"])

    @property
    def active(self) -> bool:
        return bool(self.item["spec"].get("active", True))

    def true_condition(self, kind: str) -> Object:
        """Return the condition of that type if its status is True, or else {}."""
        found = condition(self.item, kind)
        return found if found.get("status") == "True" else {}

    @property
    def is_admitted(self) -> bool:
        # An evicted Workload keeps its Admitted condition until its pods are gone.
        return bool(self.true_condition("Admitted")) and not self.true_condition("Evicted")

    @property
    def refusal(self) -> str:
        """Return Kueue's reason for reserving no quota, or an empty string if it has given none."""
        reserved = condition(self.item, "QuotaReserved")
        message = reserved.get("message", "") if reserved.get("status") == "False" else ""
        return "" if message == self.true_condition("Evicted").get("message") else str(message)

    @property
    def deactivation_by_kueue(self) -> Object:
        """Return the condition which shows that Kueue will not run the job again, or else {}.

        A deactivation by a person does not count, since the person may resume the job.
        """
        evicted, finished = self.true_condition("Evicted"), self.true_condition("Finished")
        if not self.active and evicted.get("reason", "").startswith("DeactivatedDueTo"):
            return evicted
        return finished if finished.get("reason") not in ("Succeeded", "Failed") else {}

    @property
    def may_have_run(self) -> bool:
        """Return whether it was ever evicted at a time when its pods may have started."""
        evictions = self.item.get("status", {}).get("schedulingStats", {}).get("evictions")
        if not evictions:
            return bool(condition(self.item, "Evicted"))
        return any(
            eviction["reason"] != "AdmissionCheck" and eviction.get("underlyingCause") != "WaitForStart"
            for eviction in evictions
        )

    @property
    def can_never_fit(self) -> bool:
        """Return whether Kueue's message shows that no amount of free quota would admit the job."""
        message = self.refusal
        # A Workload that was once admitted did fit, so the queues are most likely being reconfigured.
        if condition(self.item, "Evicted") or not self.active:
            return False
        if re.search(r"^LocalQueue \S+ doesn't exist|resource \S+ unavailable in ClusterQueue", message):
            return True
        ruled_out = {"".join(flavor) for flavor in FLAVOR_NEVER_FITS.findall(message)}
        rest = re.sub(r"couldn't assign flavors to pod set \S+:", "", FLAVOR_NEVER_FITS.sub("", message))
        rest = FLAVOR_IS_FULL.sub(lambda match: "" if match[1] in ruled_out else match[0], rest)
        # Any text that is left is another reason, which may be temporary.
        return bool(ruled_out) and not rest.strip(",;. ")

    @property
    def request(self) -> list[object]:
        """Return the values on which Kueue's admission decision depends."""
        values: list[object] = [self.item["spec"].get("priority", 0)]
        for pod_set in self.item["spec"]["podSets"]:
            pod = pod_set["template"]["spec"]
            values += [pod_set.get(key) for key in ("name", "count", "topologyRequest")]
            values += [pod.get(key) for key in PLACEMENT_KEYS]
            values += [container.get("resources") for container in containers(pod)]
        return values

    @property
    def is_waiting(self) -> bool:
        return self.active and not (self.true_condition("QuotaReserved") or self.true_condition("Finished"))

    def queue_order(self) -> tuple[int, float]:
        """Return the key by which Kueue sorts a queue: highest priority first, and then oldest first."""
        return -self.item["spec"].get("priority", 0), self.created_at


class QueuePositions:
    """The Workloads that wait in each LocalQueue of a namespace, in Kueue's order.

    They are sorted on first use, and all the monitors of the namespace share the result.
    """

    def __init__(self, workloads: Collection[Object] = ()) -> None:
        self._workloads = workloads

    def ahead_of(self, workload: Workload) -> int:
        """Return how many Workloads wait ahead of this one in its queue."""
        return bisect_left(self._waiting[workload.queue], workload.queue_order(), key=Workload.queue_order)

    def refused_equivalent(self, workload: Workload) -> Workload | None:
        """Return a Workload in the same queue that has the same request, and that Kueue has refused.

        From 0.18, Kueue skips a Workload that equals a refused one, and writes no reason on it.
        """
        equivalents = (other for other in self._refused[workload.queue] if other.request == workload.request)
        return next(equivalents, None) if workload.is_waiting else None

    @cached_property
    def _waiting(self) -> defaultdict[str, list[Workload]]:
        queues = defaultdict(list)
        waiting = (workload for workload in map(Workload, self._workloads) if workload.is_waiting)
        for workload in sorted(waiting, key=Workload.queue_order):
            queues[workload.queue].append(workload)
        return queues

    @cached_property
    def _refused(self) -> defaultdict[str, list[Workload]]:
        refused = {name: [each for each in queue if each.refusal] for name, queue in self._waiting.items()}
        return defaultdict(list, refused)
