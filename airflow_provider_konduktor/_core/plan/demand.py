"""Work out what the pods of a JobSet or a Deployment ask of the nodes and of a queue."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object
from airflow_provider_konduktor._core.manifests.servers.deployment import MIN_REPLICAS_LABEL
from airflow_provider_konduktor._core.spec.quantities import GIB

# Amounts are in thousandths, as the scheduler counts CPUs.
Amounts = Counter[str]


@dataclass(frozen=True)
class Demand:
    """The pods of one entry.

    Attributes:
        count: How many pods Kueue admits at once.
        needed: How many must have a node for the job to be of any use.
        may_preempt: Whether they have a priority class, and so may get room that is in use.
    """

    pod: Object
    count: int
    needed: int
    queue: str | None
    may_preempt: bool

    @classmethod
    def of(cls, item: Object) -> "Demand":
        """Return the demand of a task file's JobSet or Deployment."""
        labels, pod = item["metadata"]["labels"], conventions.pod_specs(item)[0]
        if item["kind"] == "JobSet":
            count = item["spec"]["replicatedJobs"][0]["template"]["spec"]["parallelism"]
            needed = count if conventions.has_barrier(item) else 1
        else:
            count = needed = max(int(labels[MIN_REPLICAS_LABEL]), 1)
        may_preempt = "priorityClassName" in pod or "kueue.x-k8s.io/priority-class" in labels
        return cls(pod, count, needed, labels.get(QUEUE_LABEL), may_preempt)

    @cached_property
    def requests(self) -> Amounts:
        return pod_requests(self.pod)


@lru_cache(maxsize=1024)
def amount(quantity: str) -> int:
    from kubernetes.utils import parse_quantity

    return int(Fraction(parse_quantity(quantity)) * 1000)


def amounts(quantities: Mapping[str, str]) -> Amounts:
    return Counter({name: amount(quantity) for name, quantity in quantities.items()})


def pod_requests(pod: Object) -> Amounts:
    """Return how much of each resource a pod holds, as the scheduler counts it.

    An init container runs alone, except for the sidecars that were started before it.
    """

    def requests(container: Object) -> Amounts:
        resources = container.get("resources", {})
        return amounts(resources.get("limits", {}) | resources.get("requests", {}))

    sidecars, peak = Amounts(), Amounts()
    for container in pod.get("initContainers", ()):
        peak |= sidecars + requests(container)
        if container.get("restartPolicy") == "Always":
            sidecars += requests(container)
    return peak | sum(map(requests, pod["containers"]), sidecars)


def describe_amount(resource: str, thousandths: int) -> str:
    """Return words such as "4 CPUs" or "200 GiB of memory"."""
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        return f"{round(thousandths / 1000 / GIB, 2):g} GiB of {resource}"
    return f"{thousandths / 1000:g} {'CPUs' if resource == 'cpu' else resource}"
