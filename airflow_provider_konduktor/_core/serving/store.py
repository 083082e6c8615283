"""Write a Deployment's history, unless another run has changed it."""

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.state import DeploymentState


async def reread_deployment(client: Client, state: DeploymentState) -> Object:
    """Return the live Deployment, or raise a 409 if it was replaced or its history differs from `state`'s.

    The controller updates the status so often that a write under the resourceVersion in `state` would seldom
    succeed. Only a change to the history means that the caller has to start again.
    """
    live = await client.find("Deployment", state.namespace, state.name)
    is_same = live and live["metadata"]["uid"] == state.deployment["metadata"]["uid"]
    if live and is_same and DeploymentState(live).history.annotation == state.history.annotation:
        return live
    raise ApiError(f"The Deployment {state.name} keeps changing.", 409)


async def write_history(client: Client, live: Object, history: RolloutHistory, **spec: int) -> Object:
    """Store the history, and any fields of `spec`, unless the Deployment has changed since `live`."""
    metadata = live["metadata"]
    patch = {"metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": history.annotation}}
    return await client.patch("Deployment", metadata["namespace"], metadata["name"], patch | {"spec": spec})


async def replace_history(
    client: Client, state: DeploymentState, history: RolloutHistory, **spec: int
) -> Object:
    """Do what `write_history` does, unless the stored history differs from `state`'s."""
    return await write_history(client, await reread_deployment(client, state), history, **spec)
