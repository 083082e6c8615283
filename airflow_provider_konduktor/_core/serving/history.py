"""Read and write the annotation in which a Deployment records its versions and rollouts.

The annotation changes only under the Deployment's resourceVersion, so it is also the lock between runs. The
field names are stored in the cluster, and every later release must still be able to read them.
"""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ValidationError

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import ROLLOUT_ANNOTATION
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import ClusterError

MAX_RESULTS = 10
# An object is identified by its kind and its name.
ObjectKey = tuple[str, str]


def secret_names(keys: Iterable[ObjectKey]) -> list[str]:
    return sorted(name for kind, name in keys if kind == "Secret")


class RolloutPolicy(BaseModel):
    """The task's settings, which are stored so that any run judges the rollout as its own task would.

    Attributes:
        timeout: The task's `startup_timeout`.
        queue_timeout: The task file's `provision_timeout`.
        falls_back: Whether `queue_timeout` is `fallback_seconds`, because another entry is left to try.
        by: The task and the run that started the rollout, as text for another run's log.
    """

    timeout: float | None = None
    queue_timeout: float | None = None
    rollback: bool = True
    take_over: bool = False
    by: str = ""
    falls_back: bool = False


class Version(BaseModel):
    """One version of a server.

    Attributes:
        id: The id of its rollout, or None for the Deployment as it was before a takeover.
        objects: Every Secret, Service and autoscaler that may exist for this version.
    """

    id: str | None = None
    metadata: dict[str, Any] = {}
    objects: list[ObjectKey] = []


class Rollout(Version):
    """A version that has been applied and not promoted.

    Attributes:
        template: A digest of its pod template, as the API server stored it.
        replaces: A digest of the pod template to roll back to.
    """

    id: str
    terms: RolloutPolicy = RolloutPolicy()
    started_at: float = 0
    template: str | None = None
    replaces: str | None = None


class RolloutResult(BaseModel):
    """Records how a rollout ended. It succeeded if `failure` is None."""

    id: str
    at: float
    revision: int | None = None
    metadata: dict[str, Any] = {}
    timeout: float | None = None
    failure: str | None = None
    reason: str = ""
    rolled_back: bool = False


class RolloutHistory(BaseModel):
    """The content of the annotation. With neither version, the Deployment is a placeholder with no pods.

    Attributes:
        good: The last version that rolled out successfully.
        new: A later version, which is rolling out, or has failed and was not rolled back.
        verdicts: The latest results, newest first, for a task that resumes after other runs have deployed.
        trash: Secrets that no version needs. Their names are never used again, so any run may delete them.
        claimed_by: The rollout that created the placeholder, until that rollout has started.
    """

    good: Version | None = None
    new: Rollout | None = None
    verdicts: list[RolloutResult] = []
    trash: list[str] = []
    claimed_by: str | None = None

    @classmethod
    def of(cls, deployment: Object) -> "RolloutHistory | None":
        """Return the Deployment's history, or None if it has no such annotation."""
        if (text := dig(deployment, "metadata", "annotations", ROLLOUT_ANNOTATION)) is None:
            return None
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            raise ClusterError(
                f"The annotation {ROLLOUT_ANNOTATION} of the Deployment {deployment['metadata']['name']} "
                "cannot be read. Remove it, and deploy once with take_over=True."
            ) from None

    @property
    def annotation(self) -> dict[str, str]:
        return {ROLLOUT_ANNOTATION: self.model_dump_json(exclude_defaults=True)}

    @property
    def in_progress(self) -> Rollout | None:
        """Return the rollout that has started and has no result yet."""
        return None if self.new is None or self.result_of(self.new.id) else self.new

    @property
    def objects(self) -> set[ObjectKey]:
        return {key for version in (self.good, self.new) if version for key in version.objects}

    @property
    def has_autoscaler(self) -> bool:
        return any(kind.endswith("Autoscaler") for kind, _ in self.objects)

    def result_of(self, rollout: str | None) -> RolloutResult | None:
        return next((result for result in self.verdicts if result.id == rollout), None)

    def after(
        self, result: RolloutResult, good: Version | None, new: Rollout | None = None
    ) -> "RolloutHistory":
        """Return the history after a rollout has ended, with the Secrets that it drops added to `trash`."""
        history = RolloutHistory(good=good, new=new, verdicts=[result, *self.verdicts][:MAX_RESULTS])
        history.trash = sorted({*self.trash, *secret_names(self.objects - history.objects)})
        return history
