"""Check whether a rollout may start: the server is this DAG's, it is idle, and the new version is better."""

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, Identity
from airflow_provider_konduktor._core.serving import dependents, lookup, only_if_better, takeover
from airflow_provider_konduktor._core.serving.request import RolloutRequest, StartResult, StartStatus
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError


async def precheck(client: Client, request: RolloutRequest) -> StartResult | None:
    """Return why the rollout cannot start, so that the caller can find out before it uploads any file."""
    return await blocking_reason(client, await lookup.read_state(client, request.ref), request)


async def blocking_reason(
    client: Client, state: DeploymentState | None, request: RolloutRequest
) -> StartResult | None:
    """Return why the rollout must wait or be skipped. Raise SpecError if the Deployment is someone else's."""
    if terminating := await lookup.terminating_objects(client, request.ref, state):
        note = f"{dependents.describe_terminating(terminating[0])} Waiting until it has gone."
        return StartResult(StartStatus.BLOCKED, note)
    if state is None:
        return None
    if not request.policy.take_over and (owner := _describe_other_owner(state.deployment, request.identity)):
        problem = f"The Deployment {state.namespace}/{state.name} exists, and {owner}."
        raise SpecError(f"{problem} {dependents.TAKE_OVER_HINT}")
    if other := state.history.in_progress:
        note = f"A rollout of {state.name} by {other.terms.by} has not ended. Waiting for it."
        return StartResult(StartStatus.BLOCKED, note, other.id)
    is_better, figures = only_if_better.compare(request.metadata, state.metadata, request.goals)
    if not is_better:
        return StartResult(StartStatus.NO_BETTER, f"{state.name} is left as it is: {figures}.")
    return None


def _describe_other_owner(deployment: Object, identity: Identity) -> str | None:
    installation = dig(deployment, "metadata", "labels", INSTALLATION_LABEL)
    if not (dag := takeover.dag_of(deployment)):
        return "was not made by this provider"
    if installation and identity.labels.get(INSTALLATION_LABEL, installation) != installation:
        return f"belongs to another Airflow, whose installation_id is {installation}"
    return None if dag == identity.origin.get("dag-id") else f"belongs to the DAG {dag}"
