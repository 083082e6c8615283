"""Hear from the shared watches that something about a Deployment has changed.

Rollouts are few and short, so whoever is woken asks the server, and no verdict rests on a watch that lags.
"""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from airflow_provider_konduktor._core.jobs.watch.cache import ALL_WARNINGS
from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import HASH_LABEL


def deployments_of(pod: Object) -> list[str]:
    """A ReplicaSet's name is its Deployment's and a hash."""
    suffix = f"-{pod['metadata']['labels'][HASH_LABEL]}"
    return [each["name"].removesuffix(suffix) for each in pod["metadata"].get("ownerReferences", ())]


DEPLOYMENTS, SERVICES = WatchSpec.by_name("Deployment"), WatchSpec.by_name("Service")
PODS = WatchSpec("Pod", deployments_of, labels=HASH_LABEL)


class DeploymentCache:
    """Sets `wake` at every change.

    Attributes:
        pods: The Deployment's, by uid.
        warnings: Events that may be about them, by uid. They only explain, so they need not be readable.
        trouble: Why the Deployment and its pods are not being heard of, while they are not.
    """

    def __init__(self, cluster: Cluster, ref: RolloutRef, wake: asyncio.Event) -> None:
        self.pods: dict[str, Object] = {}
        self.warnings: dict[str, Object] = {}
        self.trouble: str | None = None
        self.changed = True
        self._cluster = cluster
        self._ref = ref
        self._wake = wake
        self._subscriptions = ExitStack()
        self._subscribed: set[tuple[WatchSpec, str]] = set()
        self._awaited: set[str] = set()
        self._error: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._subscriptions:
            self.subscribe(DEPLOYMENTS, self._ref.name)
            self.subscribe(PODS, self._ref.name)
            self.subscribe(ALL_WARNINGS, self._ref.name)
            yield

    def subscribe(self, subject: WatchSpec, key: str) -> None:
        if (subject, key) not in self._subscribed:
            self._subscribed.add((subject, key))
            self._awaited.add(subject.kind)
            self._subscriptions.enter_context(
                self._cluster.subscribe(subject, self._ref.namespace, key, self)
            )

    @property
    def is_current(self) -> bool:
        """Raises the error that ended a watch for good, if one has."""
        if self._error:
            raise self._error
        return not self._awaited

    def seen(self, kind: str, item: Object, gone: bool) -> None:
        if (kept := {PODS.kind: self.pods, ALL_WARNINGS.kind: self.warnings}.get(kind)) is not None:
            kept[item["metadata"]["uid"]] = item
            if gone:
                del kept[item["metadata"]["uid"]]
        if kind != ALL_WARNINGS.kind or item["involvedObject"].get("uid") in self.pods:
            self._ring()

    def on_synced(self, kind: str) -> None:
        self._awaited.discard(kind)
        if not self._awaited:
            self.trouble = None
        self._ring()

    def on_error(self, kind: str, error: Exception, fatal: bool) -> None:
        if kind == ALL_WARNINGS.kind:
            self._awaited.discard(kind)
        else:
            self._awaited.add(kind)
            self.trouble = self.trouble or str(error)
            self._error = error if fatal else self._error
        self._ring()

    def _ring(self) -> None:
        self.changed = True
        self._wake.set()
