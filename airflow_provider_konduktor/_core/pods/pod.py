"""Read a pod's status, whether a JobSet, a Deployment or a plain Job created it."""

import re
from dataclasses import dataclass
from typing import ClassVar

from airflow_provider_konduktor._core.kube.log_masking import PodSecrets
from airflow_provider_konduktor._core.kube.objects import condition, is_terminating, parse_time
from airflow_provider_konduktor._core.kube.pod_logs import LogSource
from airflow_provider_konduktor._core.manifests.conventions import CONTAINER, Object
from airflow_provider_konduktor._core.pods.termination_message import TerminationMessage

OOM_KILLED = "OOMKilled"

DISK_EVICTION = re.compile(r"ephemeral|Usage of EmptyDir volume|low on resource: inodes")


def has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def deletion_requested_at(pod: Object) -> float | None:
    """Return when the pod's deletion was requested, or None. deletionTimestamp includes the grace period."""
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
    def is_deleted(self) -> bool:
        """Return whether the pod is terminating or already gone."""
        return self.gone or is_terminating(self.item)

    @property
    def has_ended(self) -> bool:
        return has_ended(self.item)

    @property
    def deletion_deadline(self) -> float:
        """Return when the grace period of a terminating pod ends."""
        return parse_time(self.item["metadata"]["deletionTimestamp"])

    @property
    def active_at(self) -> float:
        """Return when one of the pod's containers last started or ended, or else when it was scheduled."""
        states = [state for status in self.containers for state in status["state"].values()]
        stamps = [state.get(key) for state in states for key in ("startedAt", "finishedAt")]
        return max([self.placed_at or 0, *map(parse_time, filter(None, stamps))])

    @property
    def unready_since(self) -> float | None:
        """Return since when a pod that has a node has not been ready, or None."""
        ready = condition(self.item, "Ready")
        if ready.get("status") == "True":
            return None
        return parse_time(ready["lastTransitionTime"]) if ready.get("lastTransitionTime") else self.placed_at

    @property
    def marked_lost_at(self) -> float | None:
        """Return when Kubernetes marked a pod that has not ended as being on a silent node, or None."""
        if self.has_ended:
            return None
        # Readiness gates aside, only the node controller marks a pod unready while its containers are ready.
        containers_ready = condition(self.item, "ContainersReady").get("status") == "True"
        if containers_ready and self.unready_since and not self.item["spec"].get("readinessGates"):
            return self.unready_since
        target = condition(self.item, "DisruptionTarget")
        is_tainted = (target.get("status"), target.get("reason")) == ("True", "DeletionByTaintManager")
        return parse_time(target["lastTransitionTime"]) if is_tainted else None

    @property
    def ended_with_node(self) -> bool:
        """Return whether the pod failed because its node rebooted, or was removed from the cluster."""
        if condition(self.item, "DisruptionTarget").get("reason") == "DeletionByPodGC":
            return self.phase == "Failed" and bool(self.node) and not self.main_terminated
        # After a reboot, containerd gives this reason for each container that was running.
        reasons = (status["state"].get("terminated", {}).get("reason") for status in self.own_containers)
        return self.phase == "Failed" and "Unknown" in reasons

    @property
    def disk_eviction(self) -> str | None:
        """Return the kubelet's message if it evicted the pod for its disk use, or None.

        This includes a node whose disk is full, because the kubelet then evicts the pod that uses the most.
        """
        status = self.item.get("status", {})
        message = " ".join(status.get("message", "").split())
        return message if status.get("reason") == "Evicted" and DISK_EVICTION.search(message) else None

    @property
    def created_at(self) -> float:
        return parse_time(self.item["metadata"]["creationTimestamp"])

    @property
    def placed_at(self) -> float | None:
        """Return when the pod was scheduled to a node, or None if it has no node yet."""
        if not self.node:
            return None
        stamp = condition(self.item, "PodScheduled").get("lastTransitionTime")
        return parse_time(stamp) if stamp else self.created_at

    @property
    def main_container(self) -> str:
        """Return the name of the container that runs the user's command."""
        chosen = self.item["metadata"].get("annotations", {}).get("kubectl.kubernetes.io/default-container")
        names = [container["name"] for container in self.item["spec"]["containers"]]
        # A webhook may put its own container first.
        return str(CONTAINER if CONTAINER in names else chosen or names[0])

    @property
    def containers(self) -> list[Object]:
        """Return the status of each container, with init containers first."""
        status = self.item.get("status", {})
        return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]

    @property
    def containers_with_logs(self) -> list[str]:
        """Return the names of the containers that have started. The kubelet has no log of the others."""
        return [
            status["name"]
            for status in self.containers
            if "waiting" not in status["state"] or status.get("lastState")
        ]

    @property
    def main_terminated(self) -> Object:
        """Return the main container's terminated state, or {}. Other containers may still be running."""
        states = (status["state"] for status in self.containers if status["name"] == self.main_container)
        return next((state["terminated"] for state in states if "terminated" in state), {})

    @property
    def own_containers(self) -> list[Object]:
        """Return the status of each container except the sidecars, whose exits do not decide the pod's."""
        init_containers = self.item["spec"].get("initContainers", ())
        sidecars = {container["name"] for container in init_containers if container.get("restartPolicy")}
        return [status for status in self.containers if status["name"] not in sidecars]

    @property
    def report(self) -> TerminationMessage | None:
        """Return the main container's termination message, if our scripts wrote it."""
        return TerminationMessage.parse(self.main_terminated.get("message", ""))

    def log_source(self, container: str | None = None) -> LogSource:
        """Return the log of one container, by default the main one, with the secrets to mask in it."""
        namespace = self.item["metadata"]["namespace"]
        masked = PodSecrets.of(namespace, self.secret_prefix, self.item)
        return LogSource(namespace, self.name, container or self.main_container, secrets=masked)
