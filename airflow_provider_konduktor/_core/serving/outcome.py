"""What is said about a Deployment. These travel as JSON, in trigger events."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.errors import WAIT_ERRORS, error_class
from airflow_provider_konduktor.exceptions import KonduktorError, RolloutFailed


@dataclass(frozen=True)
class RolloutRef:
    """With no `rollout`, whichever version the Deployment has."""

    name: str
    namespace: str
    rollout: str | None = None


@dataclass(frozen=True)
class DeploymentSummary:
    """A Deployment, ours or not.

    Attributes:
        endpoint: The URL of its Service. None if it has none, or that has no address yet.
        revision: Kubernetes's number for the pods' present template.
        replicas: How many pods it is meant to have.
        metadata: That of the version which serves.
        ready_replicas: How many pods, of any version, take requests.
        rolled_out: Whether all its pods are of the present template, and ready.
    """

    name: str
    namespace: str
    endpoint: str | None = None
    revision: int | None = None
    replicas: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    ready_replicas: int = 0
    rolled_out: bool = False


@dataclass(frozen=True)
class RolloutFailure:
    """The attributes of RolloutFailed."""

    summary: str
    reason: str
    pod: str | None = None
    last_lines: list[str] = field(default_factory=list)
    rolled_back: bool = False

    @property
    def is_of_the_wait(self) -> bool:
        return self.reason in WAIT_ERRORS

    def error(self) -> KonduktorError:
        return (
            error_class(self.reason)(self.summary) if self.is_of_the_wait else RolloutFailed(**asdict(self))
        )


@dataclass(frozen=True)
class RolloutOutcome:
    """How a wait for a rollout ended."""

    deployment: DeploymentSummary
    rollout: str | None = None
    failure: RolloutFailure | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self.deployment) | {
            "rollout": self.rollout,
            "failure": self.failure and asdict(self.failure),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RolloutOutcome":
        failure = data["failure"] and RolloutFailure(**known_keys(RolloutFailure, data["failure"]))
        return cls(DeploymentSummary(**known_keys(DeploymentSummary, data)), data.get("rollout"), failure)
