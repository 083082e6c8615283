"""Watch a Deployment, its pods and their Warning Events.

These watches only wake the monitor, which then reads the Deployment from the API server. Rollouts are few
and short, so that is cheap, and a rollback must never be decided from a watch that lags.
"""

from typing import Self

from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.pod_cache import PodCache
from airflow_provider_konduktor._core.monitor.watch_set import WARNING_EVENTS, store
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import HASH_LABEL


def deployments_of(pod: Object) -> list[str]:
    """Return the name of the pod's Deployment, which is its ReplicaSet's name without the hash."""
    suffix = f"-{pod['metadata']['labels'][HASH_LABEL]}"
    return [owner["name"].removesuffix(suffix) for owner in pod["metadata"].get("ownerReferences", ())]


DEPLOYMENTS, SERVICES = WatchSpec.by_name("Deployment"), WatchSpec.by_name("Service")
PODS = WatchSpec("Pod", deployments_of, labels=HASH_LABEL)


class DeploymentCache(PodCache):
    """Keeps a Deployment's pods, and the Warning Events that may be about them, by UID."""

    kind = "Deployment"

    def __init__(self, cluster: Cluster, ref: RolloutRef) -> None:
        super().__init__(cluster, ref.namespace)
        self.name = ref.name
        self.pods_by_uid: dict[str, Object] = {}
        self.warnings: dict[str, Object] = {}

    def __enter__(self) -> Self:
        self.add(DEPLOYMENTS, self.name)
        self.add(PODS, self.name, self._on_pod)
        self.add(WARNING_EVENTS, self.name, self._on_warning, optional=True)
        return self

    @property
    def pods(self) -> list[Object]:
        return list(self.pods_by_uid.values())

    def _on_pod(self, pod: Object, gone: bool) -> None:
        store(self.pods_by_uid, pod, gone)
        self.notify()

    def _on_warning(self, event: Object, gone: bool) -> None:
        store(self.warnings, event, gone)
        if event["involvedObject"].get("uid") in self.pods_by_uid:
            self.notify()
