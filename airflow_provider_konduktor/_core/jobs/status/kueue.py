"""What Kueue's Workload says about a job."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object

JOB_UID_LABEL = "kueue.x-k8s.io/job-uid"
# Each is a reason why a flavor cannot take the job, however much quota comes free.
NEVER_IN_FLAVOR = re.compile(
    r"insufficient quota for \S+ in flavor ([^\s,]+),.*?> maximum capacity \([^)]*\)"
    r"|untolerated taint \{.*?\} in flavor ([^\s,;]+)"
    r"|flavor (\S+) doesn't match node affinity"
)
TOO_LITTLE_FREE = re.compile(r"insufficient unused quota for \S+ in flavor ([^\s,]+), \S+ more needed")
PLACEMENT_KEYS = ("nodeSelector", "affinity", "tolerations", "resources", "resourceClaims", "overhead")


def may_be_queued(jobset: Object) -> bool:
    """Kueue can be set to manage a JobSet that names no queue, and it then suspends it."""
    named = QUEUE_LABEL in jobset["metadata"].get("labels", {})
    return bool(named or jobset["spec"].get("suspend") or condition(jobset, "Suspended"))


@dataclass(frozen=True)
class Workload:
    item: Object

    @classmethod
    def latest(cls, items: Iterable[Object]) -> "Workload | None":
        """Kueue replaces one that no longer matches its job."""
        current = (cls(item) for item in items if condition(item, "Finished").get("reason") != "OutOfSync")
        return max(current, key=lambda each: each.created_at, default=None)

    @property
    def queue(self) -> str:
        return str(self.item["spec"].get("queueName", ""))

    @property
    def created_at(self) -> float:
        return parse_time(self.item["metadata"]["creationTimestamp"])

    @property
    def active(self) -> bool:
        return bool(self.item["spec"].get("active", True))

    def holds(self, kind: str) -> Object:
        """The condition if it is true, and else {}."""
        found = condition(self.item, kind)
        return found if found.get("status") == "True" else {}

    @property
    def is_admitted(self) -> bool:
        """An evicted one keeps the condition until its pods have gone."""
        return bool(self.holds("Admitted")) and not self.holds("Evicted")

    @property
    def refusal(self) -> str:
        """Why it has no quota, once Kueue has said."""
        found = condition(self.item, "QuotaReserved")
        message = found.get("message", "") if found.get("status") == "False" else ""
        return "" if message == self.holds("Evicted").get("message") else str(message)

    @property
    def deactivation_by_kueue(self) -> Object:
        """The condition that shows that Kueue will not run it again. A person's deactivation is not one."""
        evicted, finished = self.holds("Evicted"), self.holds("Finished")
        if not self.active and evicted.get("reason", "").startswith("DeactivatedDueTo"):
            return evicted
        return finished if finished.get("reason") not in ("Succeeded", "Failed") else {}

    @property
    def may_have_run(self) -> bool:
        """Whether it lost its quota for any reason but that its pods did not start."""
        evictions = self.item.get("status", {}).get("schedulingStats", {}).get("evictions")
        if not evictions:
            return bool(condition(self.item, "Evicted"))
        return any(
            each["reason"] != "AdmissionCheck" and each.get("underlyingCause") != "WaitForStart"
            for each in evictions
        )

    @property
    def can_never_fit(self) -> bool:
        """Only for one that was never admitted: otherwise the queues are most likely being rearranged."""
        message = self.refusal
        if condition(self.item, "Evicted") or not self.active:
            return False
        if re.search(r"^LocalQueue \S+ doesn't exist|resource \S+ unavailable in ClusterQueue", message):
            return True
        ruled_out = {"".join(flavor) for flavor in NEVER_IN_FLAVOR.findall(message)}
        rest = re.sub(r"couldn't assign flavors to pod set \S+:", "", NEVER_IN_FLAVOR.sub("", message))
        rest = TOO_LITTLE_FREE.sub(lambda found: "" if found[1] in ruled_out else found[0], rest)
        # Any reason that is not known here may pass.
        return bool(ruled_out) and not rest.strip(",;. ")

    @property
    def request(self) -> list[object]:
        """What Kueue's answer depends on."""
        found: list[object] = [self.item["spec"].get("priority", 0)]
        for pods in self.item["spec"]["podSets"]:
            pod = pods["template"]["spec"]
            found += [pods.get(key) for key in ("name", "count", "topologyRequest")]
            found += [pod.get(key) for key in PLACEMENT_KEYS]
            found += [each.get("resources") for each in (*pod.get("initContainers", ()), *pod["containers"])]
        return found

    @property
    def is_waiting(self) -> bool:
        return self.active and not (self.holds("QuotaReserved") or self.holds("Finished"))

    @property
    def queue_order(self) -> tuple[int, float]:
        return -self.item["spec"].get("priority", 0), self.created_at


class QueuePositions:
    """Who waits in each LocalQueue of a namespace, in Kueue's order: by priority, and then by age.

    They are sorted when first needed, and once for all waiters.
    """

    def __init__(self, workloads: Collection[Object] = ()) -> None:
        self._workloads = workloads

    def ahead_of(self, workload: Workload) -> int:
        return bisect_left(
            self._waiting[workload.queue], workload.queue_order, key=lambda each: each.queue_order
        )

    def refused_equivalent(self, workload: Workload) -> Workload | None:
        """From 0.18, Kueue passes in silence over a job that asks for the same as one that it has refused."""
        twins = (each for each in self._refused[workload.queue] if each.request == workload.request)
        return next(twins, None) if workload.is_waiting else None

    @cached_property
    def _waiting(self) -> defaultdict[str, list[Workload]]:
        lines = defaultdict(list)
        waiting = (each for each in map(Workload, self._workloads) if each.is_waiting)
        for each in sorted(waiting, key=lambda each: each.queue_order):
            lines[each.queue].append(each)
        return lines

    @cached_property
    def _refused(self) -> defaultdict[str, list[Workload]]:
        refused = {queue: [each for each in line if each.refusal] for queue, line in self._waiting.items()}
        return defaultdict(list, refused)
