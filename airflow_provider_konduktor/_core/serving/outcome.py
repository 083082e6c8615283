"""Describe a Deployment and the end of a rollout, in values that trigger events hold as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.errors import WAIT_ERRORS, error_class
from airflow_provider_konduktor.exceptions import KonduktorError, RolloutFailed

# A rollout that fails for this reason is followed by one with the next entry of the task's resources.
NO_ROOM = "NoRoom"


@dataclass(frozen=True)
class RolloutRef:
    """Identifies a rollout. Without a `rollout` id, it means whichever version the Deployment has."""

    name: str
    namespace: str
    rollout: str | None = None


@dataclass(frozen=True)
class DeploymentSummary:
    """Describes a Deployment, whether or not this provider created it.

    Attributes:
        endpoint: The URL of its Service. None if there is no Service, or the Service has no address yet.
        revision: Kubernetes's number for the current pod template.
        replicas: How many pods it is meant to have.
        metadata: The `metadata` of the version that is serving.
        ready_replicas: How many pods, of any version, take requests.
        rolled_out: Whether all its pods are of the current template, and ready.
        resources: The entry of the task's resources that it has, if there was a choice.
    """

    name: str
    namespace: str
    endpoint: str | None = None
    revision: int | None = None
    replicas: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    ready_replicas: int = 0
    rolled_out: bool = False
    resources: dict[str, Any] | None = None


@dataclass(frozen=True)
class RolloutFailure:
    """Says why a rollout failed. Its fields are the attributes of `RolloutFailed`."""

    summary: str
    reason: str
    pod: str | None = None
    last_lines: list[str] = field(default_factory=list)
    rolled_back: bool = False

    @property
    def is_wait_error(self) -> bool:
        """Return whether the wait failed, as on a ClusterError, so that the rollout itself may go on."""
        return self.reason in WAIT_ERRORS

    def error(self) -> KonduktorError:
        if self.is_wait_error:
            return error_class(self.reason)(self.summary)
        return RolloutFailed(**asdict(self))


@dataclass(frozen=True)
class RolloutOutcome:
    """Says how the wait for a rollout ended. It succeeded if `failure` is None."""

    deployment: DeploymentSummary
    rollout: str | None = None
    failure: RolloutFailure | None = None

    @property
    def was_deleted(self) -> bool:
        return self.failure is not None and self.failure.reason == "Deleted"

    def to_json(self) -> dict[str, Any]:
        failure = self.failure and asdict(self.failure)
        return asdict(self.deployment) | {"rollout": self.rollout, "failure": failure}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RolloutOutcome":
        failure = data["failure"] and RolloutFailure(**known_keys(RolloutFailure, data["failure"]))
        return cls(DeploymentSummary(**known_keys(DeploymentSummary, data)), data.get("rollout"), failure)
