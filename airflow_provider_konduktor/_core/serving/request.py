"""Define the arguments and the result of `start_rollout`."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.serving.history import RolloutPolicy
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import digest


class StartStatus(enum.Enum):
    """Says whether a rollout has started, and why not."""

    STARTED, UNCHANGED, NO_BETTER, BLOCKED = range(4)


@dataclass(frozen=True)
class StartResult:
    """The result of trying to start a rollout.

    Attributes:
        note: A sentence for the task's log.
        rollout: With BLOCKED, the id of the rollout to wait for, or None to wait for a deletion.
    """

    status: StartStatus
    note: str = ""
    rollout: str | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RolloutRequest:
    """Describes the rollout that a run wants to start.

    Attributes:
        ref: The Deployment, and the id that the rollout will have.
        goals: The operator's `only_if_better`.
        keeps_selector: Whether to keep an existing Deployment's selector, and give its labels to the pods.
    """

    ref: RolloutRef
    identity: Identity
    policy: RolloutPolicy = field(default_factory=RolloutPolicy)
    metadata: dict[str, Any] = field(default_factory=dict)
    goals: Mapping[str, str] = field(default_factory=dict)
    keeps_selector: bool = True


@dataclass(frozen=True)
class DesiredObjects:
    """Renders a server's objects, given a stem, which is the prefix of the names of its Secrets.

    Attributes:
        objects: Returns the objects, with the Deployment last.
        unplaced: Returns the same, but rendered with no knowledge of the cluster's nodes.
        shared: The shared Secrets that the objects refer to, by name.
    """

    objects: Callable[[str], list[Object]]
    unplaced: Callable[[str], list[Object]]
    shared: Mapping[str, Object]

    @property
    def secrets_digest(self) -> str:
        """Return a digest of the content of all the server's Secrets.

        The digest would let a weak password be guessed, so it must be stored only in a Secret.
        """
        secrets = (item for item in self.objects("any") if item["kind"] == "Secret")
        own = [[secret.get("data"), secret.get("stringData")] for secret in secrets]
        return digest([own, {name: secret.get("data") for name, secret in self.shared.items()}])
