"""Define the arguments and the result of `start_rollout`."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.serving.history import DagRun, RolloutPolicy
from airflow_provider_konduktor._core.serving.only_if_better import Comparison
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import digest, template_digest


class StartStatus(enum.Enum):
    """Says whether a rollout has started, and why not."""

    STARTED, UNCHANGED, SKIPPED, BLOCKED = range(4)


@dataclass(frozen=True)
class StartResult:
    """The result of trying to start a rollout.

    Attributes:
        note: A sentence for the task's log.
        wait_for: With BLOCKED, the rollout to wait for. If it has no id, the wait is for a deletion.
    """

    status: StartStatus
    note: str = ""
    wait_for: RolloutRef | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RolloutRequest:
    """Describes the rollout that a run wants to start.

    Attributes:
        ref: The Deployment, and the id that the rollout will have.
        comparison: The operator's `only_if_better`, with its margins and fresh scores.
        keeps_selector: Whether to keep an existing Deployment's selector, and give its labels to the pods.
        made_by: The DAG run that made the version.
        run_after: When that run was first due, which a Clear does not change.
        earlier_try: The id of the rollout that an earlier try of the task made.
        was_cleared: Whether the task has been cleared since that try.
        is_followed: Whether the caller will follow the rollout to its end.
        is_canary: Whether `ref` names the Deployment of a canary.
        wants_canary: Whether the rollout may start only if a canary would have nothing to run beside.
        restores: The id of the earlier version that the objects are a copy of.
        promotes: The id of the canary that the objects are a copy of.
        expects: The id of the version that must still be the good one.
    """

    ref: RolloutRef
    identity: Identity
    policy: RolloutPolicy = field(default_factory=RolloutPolicy)
    metadata: dict[str, Any] = field(default_factory=dict)
    comparison: Comparison = field(default_factory=Comparison)
    keeps_selector: bool = True
    made_by: DagRun | None = None
    run_after: float = 0
    earlier_try: str | None = None
    was_cleared: bool = False
    is_followed: bool = True
    is_canary: bool = False
    wants_canary: bool = False
    restores: str | None = None
    promotes: str | None = None
    expects: str | None = None

    @property
    def is_copy(self) -> bool:
        return bool(self.restores or self.promotes)


@dataclass(frozen=True)
class DesiredObjects:
    """Renders a server's objects, given a stem, which is the prefix of the names of its Secrets.

    Attributes:
        objects: Returns the objects, with the Deployment last.
        secrets_digest: A digest of the content of all the server's Secrets. It would let a weak password be
            guessed, so it must be stored only in a Secret.
        fingerprint: The value for `Version.fingerprint`.
        release: For a canary, returns the objects of the stable server.
    """

    objects: Callable[[str], list[Object]]
    secrets_digest: str
    fingerprint: str
    release: Callable[[str], list[Object]] | None = None

    @classmethod
    def of(
        cls,
        objects: Callable[[str], list[Object]],
        unplaced: Callable[[str], list[Object]],
        shared: Mapping[str, Object],
    ) -> "DesiredObjects":
        """`unplaced` renders with no knowledge of the nodes. `shared` has the shared Secrets, by name."""
        secrets = (item for item in objects("any") if item["kind"] == "Secret")
        own = [[secret.get("data"), secret.get("stringData")] for secret in secrets]
        content = digest([own, {name: secret.get("data") for name, secret in shared.items()}])
        return cls(objects, content, template_digest(unplaced("any")[-1]))
