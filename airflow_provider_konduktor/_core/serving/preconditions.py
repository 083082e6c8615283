"""Why a rollout may not begin: it is another's server, another's turn, or no better."""

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, Identity
from airflow_provider_konduktor._core.serving import dependents, only_if_better, takeover
from airflow_provider_konduktor._core.serving.lookup import read_state, terminating_objects
from airflow_provider_konduktor._core.serving.request import RolloutRequest, StartResult, StartStatus
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError


async def precheck(client: Client, request: RolloutRequest) -> StartResult | None:
    """Before any file is uploaded."""
    return await blocking_reason(client, await read_state(client, request.ref), request)


async def blocking_reason(
    client: Client, state: DeploymentState | None, request: RolloutRequest
) -> StartResult | None:
    for item in await terminating_objects(client, request.ref, state):
        return StartResult(
            StartStatus.BLOCKED, f"{dependents.describe_terminating(item)} Waiting until it has gone."
        )
    if state is None:
        return None
    if not request.terms.take_over and (whose := _whose(state.deployment, request.identity)):
        raise SpecError(
            f"The Deployment {state.namespace}/{state.name} exists, and {whose}. {dependents.TAKE_OVER}"
        )
    if other := state.history.in_progress:
        return StartResult(
            StartStatus.BLOCKED,
            f"A rollout of {state.name} by {other.terms.by} has not ended. Waiting for it.",
            other.id,
        )
    is_better, figures = only_if_better.compare(request.metadata, state.metadata, request.goals)
    return (
        None
        if is_better
        else StartResult(StartStatus.NO_BETTER, f"{state.name} is left as it is: {figures}.")
    )


def _whose(deployment: Object, identity: Identity) -> str | None:
    about = deployment["metadata"]
    dag, installation = takeover.dag_of(deployment), dig(about, "labels", INSTALLATION_LABEL)
    if not dag:
        return "was not made by this provider"
    if installation and identity.labels.get(INSTALLATION_LABEL, installation) != installation:
        return f"belongs to another Airflow, whose installation_id is {installation}"
    return None if dag == identity.origin.get("dag-id") else f"belongs to the DAG {dag}"
