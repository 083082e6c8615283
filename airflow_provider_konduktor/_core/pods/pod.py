"""Read a pod's status, whether a JobSet, a Deployment or a plain Job created it."""

import re
from dataclasses import dataclass
from typing import ClassVar

from airflow_provider_konduktor._core.kube.log_masking import PodSecrets
from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.kube.pod_logs import LogSource
from airflow_provider_konduktor._core.manifests.conventions import CONTAINER, Object
from airflow_provider_konduktor._core.pods.termination_message import TerminationMessage

OOM_KILLED = "OOMKilled"

OF_THE_DISK = re.compile(r"ephemeral|Usage of EmptyDir volume|low on resource: inodes")


def has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def deletion_requested_at(pod: Object) -> float | None:
    stamp = pod["metadata"].get("deletionTimestamp")
    return parse_time(stamp) - pod["metadata"].get("deletionGracePeriodSeconds", 0) if stamp else None


@dataclass(frozen=True)
class Pod:
    """A pod as it was last seen.

    Attributes:
        item: The pod's JSON.
        gone: Whether it has since been removed from the API server.
        number: Its rank in a job, or its position among the new replicas of a server.
        noun: What log lines call such a pod, before its number.
    """

    item: Object
    gone: bool = False
    number: int = 0
    noun: ClassVar[str] = "pod"

    @property
    def name(self) -> str:
        return str(self.item["metadata"]["name"])

    @property
    def secret_prefix(self) -> str:
        """Return how the names of the pod's own Secrets begin."""
        return ""

    @property
    def uid(self) -> str:
        return str(self.item["metadata"]["uid"])

    @property
    def node(self) -> str | None:
        return self.item["spec"].get("nodeName") or None

    @property
    def phase(self) -> str:
        return str(self.item.get("status", {}).get("phase", "Pending"))

    @property
    def leaving(self) -> bool:
        return self.gone or "deletionTimestamp" in self.item["metadata"]

    @property
    def has_ended(self) -> bool:
        return has_ended(self.item)

    @property
    def deletion_deadline(self) -> float:
        """When the grace period of a pod that is being deleted ends."""
        return parse_time(self.item["metadata"]["deletionTimestamp"])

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
        status = self.item.get("status", {})
        message = " ".join(status.get("message", "").split())
        return message if status.get("reason") == "Evicted" and OF_THE_DISK.search(message) else None

    @property
    def created_at(self) -> float:
        return parse_time(self.item["metadata"]["creationTimestamp"])

    @property
    def placed_at(self) -> float | None:
        if not self.node:
            return None
        stamp = condition(self.item, "PodScheduled").get("lastTransitionTime")
        return parse_time(stamp) if stamp else self.created_at

    @property
    def main_container(self) -> str:
        chosen = self.item["metadata"].get("annotations", {}).get("kubectl.kubernetes.io/default-container")
        names = [each["name"] for each in self.item["spec"]["containers"]]
        # A webhook may put its own container first.
        return str(CONTAINER if CONTAINER in names else chosen or names[0])

    @property
    def containers(self) -> list[Object]:
        """The status of each container, init containers first."""
        status = self.item.get("status", {})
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
            each["name"] for each in self.item["spec"].get("initContainers", ()) if each.get("restartPolicy")
        }
        return [each for each in self.containers if each["name"] not in sidecars]

    @property
    def report(self) -> TerminationMessage | None:
        return TerminationMessage.parse(self.main_terminated.get("message", ""))

    def log_source(self, container: str | None = None) -> LogSource:
        metadata = self.item["metadata"]
        namespace = metadata["namespace"]
        hidden = PodSecrets.of(namespace, self.secret_prefix, self.item)
        return LogSource(namespace, metadata["name"], container or self.main_container, hidden=hidden)
