"""Compute a server's state from its Deployment, ReplicaSets and pods, without making any request."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from airflow_provider_konduktor._core.kube.objects import condition, is_terminating, parse_time
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.manifests.identity import CANARY_LABEL
from airflow_provider_konduktor._core.manifests.servers.deployment import REVISION
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutRef
from airflow_provider_konduktor._core.serving.replica import Replica
from airflow_provider_konduktor._core.spec.tree import dig

HASH_LABEL = "pod-template-hash"
RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _template(item: Object, *ignored: str) -> object:
    """Return a pod template's spec, labels and annotations, without the `ignored` keys, for comparison."""
    template = item["spec"]["template"]
    tables = (dig(template, "metadata", name) or {} for name in ("labels", "annotations"))
    return template["spec"], [{key: table[key] for key in table if key not in ignored} for table in tables]


def template_digest(item: Object) -> str:
    """Return a digest of the pod template, which is the same for a Deployment and its ReplicaSet.

    `kubectl rollout restart` does not change it.
    """
    return digest(_template(item, RESTARTED_AT, HASH_LABEL))


def snapshot(deployment: Object) -> Object:
    """Return a copy of a live Deployment that can be applied, without what the cluster maintains."""
    live = deployment["metadata"]
    annotations = {key: value for key, value in live.get("annotations", {}).items() if key != REVISION}
    metadata = {"name": live["name"], "namespace": live["namespace"], "labels": live.get("labels", {})}
    metadata["annotations"] = annotations
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment["spec"]}


def is_owned(item: Object, owner: Object) -> bool:
    return any(ref["uid"] == owner["metadata"]["uid"] for ref in item["metadata"].get("ownerReferences", ()))


def _revision(item: Object) -> int | None:
    text = dig(item, "metadata", "annotations", REVISION)
    return int(text) if text and text.isdigit() else None


@dataclass(frozen=True)
class DeploymentState:
    """The state of a Deployment at one moment. Its "new" pods are those of its current template."""

    deployment: Object
    replica_sets: list[Object] = field(default_factory=list)
    pods: list[Object] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.deployment["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.deployment["metadata"]["namespace"])

    @property
    def is_terminating(self) -> bool:
        return is_terminating(self.deployment)

    @cached_property
    def history(self) -> RolloutHistory:
        return RolloutHistory.of(self.deployment) or RolloutHistory()

    @property
    def stable_ref(self) -> RolloutRef | None:
        """Return the stable Deployment, if this one is a canary."""
        name = dig(self.deployment, "metadata", "labels", CANARY_LABEL)
        return RolloutRef(name, self.namespace) if name else None

    @property
    def replicas(self) -> int:
        return int(self.deployment["spec"].get("replicas", 1))

    def count(self, name: str) -> int:
        """Return a counter of the Deployment's status, where Kubernetes omits those that are 0."""
        return int(dig(self.deployment, "status", name) or 0)

    @cached_property
    def new_set(self) -> Object | None:
        """Return the ReplicaSet that has the current template.

        Revision numbers lag, so the templates are compared, as the Deployment controller does.
        """
        current = _template(self.deployment, HASH_LABEL)
        return next((item for item in self.replica_sets if _template(item, HASH_LABEL) == current), None)

    @property
    def revision(self) -> int | None:
        return _revision(self.new_set) if self.new_set else None

    @cached_property
    def new_pods(self) -> list[Replica]:
        """Return the live pods of the current template, numbered from the oldest."""
        owned = [Replica(pod) for pod in self.pods if self.new_set and is_owned(pod, self.new_set)]
        live = [pod for pod in owned if not (pod.is_deleted or pod.has_ended)]
        live.sort(key=lambda pod: (pod.created_at, pod.name))
        return [Replica(pod.item, number=number) for number, pod in enumerate(live)]

    @property
    def new_ready(self) -> int:
        """Return how many new pods are ready."""
        return sum(pod.ready_at is not None for pod in self.new_pods)

    def is_down(self, now: float) -> bool:
        """Return whether the server should have pods, and has none that is up."""
        return bool(self.replicas) and not any(Replica(pod).is_up(now) for pod in self.pods)

    @property
    def is_observed(self) -> bool:
        """Return whether the controller has seen the current spec, so that the status describes it."""
        return bool(self.count("observedGeneration") >= self.deployment["metadata"]["generation"])

    @property
    def rolled_out(self) -> bool:
        """Return whether the rollout is complete, by the rule of `kubectl rollout status`.

        The Available condition and the count of ready pods are not enough, since they include old pods.
        """
        updated = self.count("updatedReplicas")
        return (
            self.is_observed
            and not self.history.claimed_by
            and self.new_set is not None
            and self.revision == _revision(self.deployment)
            and self.replicas <= updated
            and self.count("replicas") <= updated <= self.count("availableReplicas")
            # The status may still count a pod whose deletion the controller has not seen yet.
            and self.new_ready >= self.replicas
        )

    @property
    def has_served(self) -> bool:
        """Return whether the latest rollout is complete, or once was and is not crash-looping.

        A pod that is evicted after the rollout has completed must not cause a rollback.
        """
        if self.history.new and self.history.new.terms.needs_pod:
            return self.rolled_out and self.replicas > 0
        is_broken = not self.new_ready and any(pod.crash_loops for pod in self.new_pods)
        return self.rolled_out or (self._was_complete() and not is_broken)

    def _was_complete(self) -> bool:
        # The controller keeps the reason NewReplicaSetAvailable until pods of another template appear.
        progress, new = condition(self.deployment, "Progressing"), self.history.new
        if not (new and self.new_set and progress.get("reason") == "NewReplicaSetAvailable"):
            return False
        has_new_template = new.replaces != template_digest(self.deployment)
        is_fresh = has_new_template or parse_time(progress["lastUpdateTime"]) > new.started_at
        name = self.new_set["metadata"]["name"]
        return self.is_observed and is_fresh and f'"{name}"' in progress["message"]

    @property
    def was_edited(self) -> bool:
        """Return whether someone else has changed the pod template since the latest rollout started."""
        new = self.history.new
        return new is not None and new.template not in (None, template_digest(self.deployment))

    @property
    def new_serves(self) -> bool:
        """Return whether the latest rollout's version has replaced the previous one.

        A template that was edited by hand still counts as that version.
        """
        if not (new := self.history.new):
            return False
        if not self.was_edited:
            return self.has_served
        ready = {template_digest(item) for item in self.replica_sets if dig(item, "status", "readyReplicas")}
        return bool(ready) and new.replaces not in ready

    @property
    def stems_in_use(self) -> set[str]:
        """Return the name prefixes of the Secrets that serving pods would need to restart a container."""
        return {pod.secret_prefix for pod in map(Replica, self.pods) if pod.ready_at and not pod.is_deleted}

    @property
    def metadata(self) -> dict[str, Any]:
        """Return the user's `metadata` for the version that is serving."""
        version = self.history.new if self.new_serves else self.history.good
        return version.metadata if version else {}

    def summary(self, endpoint: str | None = None) -> DeploymentSummary:
        return DeploymentSummary(
            self.name,
            self.namespace,
            endpoint,
            self.revision,
            self.replicas,
            self.metadata,
            self.count("readyReplicas"),
            self.rolled_out,
            entries.entry.describe() if (entries := Entries.of(self.deployment)) else None,
        )
