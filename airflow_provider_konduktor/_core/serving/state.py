"""What a Deployment, its ReplicaSets and its pods say. A pure function of those objects."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import SECRETS_ANNOTATION
from airflow_provider_konduktor._core.manifests.servers.deployment import REVISION
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary
from airflow_provider_konduktor._core.spec.tree import dig

HASH_LABEL = "pod-template-hash"
RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _template(item: Object, *without: str) -> object:
    template = item["spec"]["template"]
    about = (dig(template, "metadata", kind) or {} for kind in ("labels", "annotations"))
    return template["spec"], [{key: each[key] for key in each.keys() - set(without)} for each in about]


def template_digest(item: Object) -> str:
    """The same for a Deployment and its ReplicaSet. `kubectl rollout restart` leaves it as it is."""
    return digest(_template(item, RESTARTED_AT, HASH_LABEL))


def is_owned(item: Object, owner: Object) -> bool:
    return any(
        each["uid"] == owner["metadata"]["uid"] for each in item["metadata"].get("ownerReferences", ())
    )


def _revision(item: Object) -> int | None:
    text = dig(item, "metadata", "annotations", REVISION)
    return int(text) if text and text.isdigit() else None


class Replica(Pod):
    """A pod of a Deployment. Its container is started again, so the way that it ended soon moves aside."""

    noun = "replica"

    @property
    def secret_prefix(self) -> str:
        return dig(self.item, "metadata", "annotations", SECRETS_ANNOTATION) or ""

    @property
    def main_terminated(self) -> Object:
        return next(
            (last_terminated(each) for each in self.containers if each["name"] == self.main_container), {}
        )

    @property
    def ready_at(self) -> float | None:
        ready = condition(self.item, "Ready")
        return parse_time(ready["lastTransitionTime"]) if ready.get("status") == "True" else None

    @property
    def crash_loops(self) -> list[Object]:
        """Statuses of containers that are down for the second time. One crash may be bad luck."""
        spec = self.item["spec"]
        sidecars = (each for each in spec.get("initContainers", ()) if "restartPolicy" in each)
        lasting = {each["name"] for each in (*sidecars, *spec["containers"])}
        return [
            each
            for each in self.containers
            if each.get("restartCount")
            and "running" not in each["state"]
            and (ending := last_terminated(each))
            and (ending.get("exitCode") or each["name"] in lasting)
        ]


def last_terminated(status: Object) -> Object:
    """How a container last ended, or {}."""
    return status["state"].get("terminated") or dig(status, "lastState", "terminated") or {}


@dataclass(frozen=True)
class DeploymentState:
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
    def is_leaving(self) -> bool:
        return "deletionTimestamp" in self.deployment["metadata"]

    @cached_property
    def history(self) -> RolloutHistory:
        return RolloutHistory.of(self.deployment) or RolloutHistory()

    @property
    def replicas(self) -> int:
        return int(self.deployment["spec"].get("replicas", 1))

    def count(self, kind: str) -> int:
        """Of `status`, which leaves out a counter that is 0."""
        return int(dig(self.deployment, "status", kind) or 0)

    @cached_property
    def new_set(self) -> Object | None:
        """By its template, as the controller finds it. The numbers of revisions lag."""
        wanted = _template(self.deployment, HASH_LABEL)
        return next((each for each in self.replica_sets if _template(each, HASH_LABEL) == wanted), None)

    @property
    def revision(self) -> int | None:
        return _revision(self.new_set) if self.new_set else None

    @cached_property
    def new_pods(self) -> list[Replica]:
        """The oldest first."""
        own = [each for each in self.pods if self.new_set and is_owned(each, self.new_set)]
        live = [each for each in (Replica(pod) for pod in own) if not (each.leaving or each.has_ended)]
        live.sort(key=lambda each: (each.created_at, each.name))
        return [Replica(each.item, number=number) for number, each in enumerate(live)]

    @property
    def new_ready(self) -> int:
        return sum(each.ready_at is not None for each in self.new_pods)

    @property
    def is_observed(self) -> bool:
        return bool(self.count("observedGeneration") >= self.deployment["metadata"]["generation"])

    @property
    def rolled_out(self) -> bool:
        """As `kubectl rollout status` has it. Available, or a count of ready pods, may speak of old ones."""
        updated = self.count("updatedReplicas")
        return (
            self.is_observed
            and not self.history.claimed_by
            and self.new_set is not None
            and self.revision == _revision(self.deployment)
            and self.replicas <= updated
            and self.count("replicas") <= updated <= self.count("availableReplicas")
            # The counts may be from a moment when the controller had not yet seen a pod go.
            and self.new_ready >= self.replicas
        )

    @property
    def has_served(self) -> bool:
        """Rolled out now, or at some time since the latest rollout began. Pods get evicted."""
        is_broken = not self.new_ready and any(each.crash_loops for each in self.new_pods)
        return self.rolled_out or (self._was_complete and not is_broken)

    @property
    def _was_complete(self) -> bool:
        """The controller leaves this condition alone until pods of another template appear."""
        progress, new = condition(self.deployment, "Progressing"), self.history.new
        if not (new and self.new_set and progress.get("reason") == "NewReplicaSetAvailable"):
            return False
        has_new_template = new.replaces != template_digest(self.deployment)
        is_fresh = has_new_template or parse_time(progress["lastUpdateTime"]) > new.started_at
        return (
            self.is_observed and is_fresh and f'"{self.new_set["metadata"]["name"]}"' in progress["message"]
        )

    @property
    def was_edited(self) -> bool:
        """Something else has changed the pods' template since the latest rollout began."""
        new = self.history.new
        return new is not None and new.template not in (None, template_digest(self.deployment))

    @property
    def new_serves(self) -> bool:
        """Whether the latest rollout's version has taken over. An edit by hand leaves it that version."""
        if not (new := self.history.new):
            return False
        if not self.was_edited:
            return self.has_served
        ready = {template_digest(each) for each in self.replica_sets if dig(each, "status", "readyReplicas")}
        return bool(ready) and new.replaces not in ready

    @property
    def stems_in_use(self) -> set[str]:
        """Of the Secrets that pods which still take requests would need in order to restart."""
        pods = (Replica(each) for each in self.pods)
        return {each.secret_prefix for each in pods if each.ready_at and not each.leaving}

    @property
    def metadata(self) -> dict[str, Any]:
        """That of the version which serves."""
        history = self.history
        version = history.new if self.new_serves else history.good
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
        )
