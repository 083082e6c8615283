"""What a Deployment's annotation says of its versions. An upgrade must go on reading it.

It changes only under the Deployment's resourceVersion, so it is also the lock between runs.
"""

from typing import Any

from pydantic import BaseModel, ValidationError

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import ROLLOUT_ANNOTATION
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import ClusterError

MAX_RESULTS = 10
# A kind and a name.
Address = tuple[str, str]


class RolloutPolicy(BaseModel):
    """Kept in the cluster, so that whoever follows a rollout judges it as its own task would."""

    timeout: float | None = None
    queue_timeout: float | None = None
    rollback: bool = True
    take_over: bool = False
    by: str = ""


class Version(BaseModel):
    """`objects` are all that may exist for its sake. With no `id`, it is a Deployment that was taken over."""

    id: str | None = None
    metadata: dict[str, Any] = {}
    objects: list[Address] = []


class Rollout(Version):
    """`template` is a digest of the pods' template as the cluster stored it, and `replaces` of the last."""

    id: str
    terms: RolloutPolicy = RolloutPolicy()
    started_at: float = 0
    template: str | None = None
    replaces: str | None = None


class RolloutResult(BaseModel):
    """How a rollout ended. With no `failure`, it came to serve."""

    id: str
    at: float
    revision: int | None = None
    metadata: dict[str, Any] = {}
    timeout: float | None = None
    failure: str | None = None
    reason: str = ""
    rolled_back: bool = False


class RolloutHistory(BaseModel):
    """With neither version, the Deployment only holds its name, and has no pods.

    Attributes:
        good: The last version that came to serve.
        new: A later one, which is rolling out, or has failed and was left as it is.
        verdicts: The latest, for a task that comes back after other runs have deployed.
        trash: Secrets that no version needs. Their names are never used again, so anyone may delete them.
        claimed_by: The rollout that made the Deployment, until it has begun.
    """

    good: Version | None = None
    new: Rollout | None = None
    verdicts: list[RolloutResult] = []
    trash: list[str] = []
    claimed_by: str | None = None

    @classmethod
    def of(cls, deployment: Object) -> "RolloutHistory | None":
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
        return None if self.new is None or self.result_of(self.new.id) else self.new

    @property
    def objects(self) -> set[Address]:
        return {address for each in (self.good, self.new) if each for address in each.objects}

    @property
    def has_autoscaler(self) -> bool:
        return any(kind.endswith("Autoscaler") for kind, _ in self.objects)

    def result_of(self, rollout: str | None) -> RolloutResult | None:
        return next((each for each in self.verdicts if each.id == rollout), None)

    def ended(
        self, result_of: RolloutResult, good: Version | None, new: Rollout | None = None
    ) -> "RolloutHistory":
        after = RolloutHistory(good=good, new=new, verdicts=[result_of, *self.verdicts][:MAX_RESULTS])
        after.trash = sorted(
            {*self.trash, *(name for kind, name in self.objects - after.objects if kind == "Secret")}
        )
        return after
