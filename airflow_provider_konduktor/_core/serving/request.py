"""What a run asks for, and the answer that it gets."""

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
    STARTED, UNCHANGED, NO_BETTER, BLOCKED = range(4)


@dataclass(frozen=True)
class StartResult:
    """With BLOCKED, `rollout` is the one to wait for, or None for a deletion."""

    step: StartStatus
    note: str = ""
    rollout: str | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RolloutRequest:
    """What a run asks for.

    Attributes:
        ref: With the id that its rollout will have.
        goals: `only_if_better`.
        keeps_selector: Whether the pods may take the labels of a selector that the Deployment has already.
    """

    ref: RolloutRef
    identity: Identity
    terms: RolloutPolicy = field(default_factory=RolloutPolicy)
    metadata: dict[str, Any] = field(default_factory=dict)
    goals: Mapping[str, str] = field(default_factory=dict)
    keeps_selector: bool = True


@dataclass(frozen=True)
class DesiredObjects:
    """A spec, ready to be rendered with a stem for its Secrets' names.

    Attributes:
        unplaced: As `objects`, but with no knowledge of the cluster's nodes.
        shared: The cluster's Secrets that they use.
    """

    objects: Callable[[str], list[Object]]
    unplaced: Callable[[str], list[Object]]
    shared: Mapping[str, Object]

    @property
    def digest(self) -> str:
        """It would let a weak password be guessed, so it is kept only in a Secret."""
        own = [
            [each.get("data"), each.get("stringData")]
            for each in self.objects("any")
            if each["kind"] == "Secret"
        ]
        return digest([own, {name: each.get("data") for name, each in self.shared.items()}])
