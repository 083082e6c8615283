"""List the versions of a server, for the hook, the command line and the page."""

from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.serving import dependents, lookup
from airflow_provider_konduktor._core.serving.history import Version
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.serving.succession import with_release_facts

SERVING, KEPT, ROLLED_BACK = "serving", "kept", "rolled back"


@dataclass(frozen=True)
class ServerVersion:
    """Describes a version that serves, or that a rollback can go to.

    Attributes:
        revision: The number to give to a rollback.
        state: "serving", "kept" or "rolled back".
        dag_id: The DAG of the run that made it. None if that was not recorded.
        released_at: When it first served, in Unix time.
        envs: The plain variables of its first container. Only `get_serving_version` fills this in.
    """

    revision: int | None
    state: str
    metadata: dict[str, Any]
    dag_id: str | None = None
    run_id: str | None = None
    released_at: float | None = None
    envs: dict[str, str] = field(default_factory=dict)


def versions_of(state: DeploymentState) -> list[ServerVersion]:
    """Return the serving version, and then the earlier ones, latest first."""
    history = state.history
    good = with_release_facts(history)
    kept = [_describe(each, ROLLED_BACK if each.rolled_back_at else KEPT) for each in history.earlier]
    if history.new and state.new_serves:  # No run has recorded yet that its rollout succeeded.
        serving = replace(_describe(history.new, SERVING), revision=state.revision)
        return [serving, *([_describe(good, KEPT)] if good and good.id else []), *kept]
    return [_describe(good, SERVING), *kept] if good and good.id else kept


async def list_versions(client: Client, ref: RolloutRef) -> list[ServerVersion]:
    state = await lookup.read_state(client, ref)
    return versions_of(state) if state else []


async def read_serving_version(client: Client, ref: RolloutRef) -> ServerVersion | None:
    if not (state := await lookup.read_state(client, ref)) or not (versions := versions_of(state)):
        return None
    deployment = state.deployment
    if state.history.new and not state.new_serves:
        data = await dependents.read_rollback_data(client, deployment, state.history.new)
        deployment = (data.before if data else None) or deployment
    variables = deployment["spec"]["template"]["spec"]["containers"][0].get("env", ())
    envs = {
        each["name"]: each.get("value", "").replace("$$", "$")
        for each in variables
        if "valueFrom" not in each
    }
    return replace(
        versions[0], envs={name: text for name, text in envs.items() if not name.startswith("_KONDUKTOR")}
    )


def _describe(version: Version, state: str) -> ServerVersion:
    run = version.made_by.model_dump() if version.made_by else {}
    revision = version.revisions[-1] if version.revisions else None
    return ServerVersion(revision, state, version.metadata, **run, released_at=version.released_at or None)
