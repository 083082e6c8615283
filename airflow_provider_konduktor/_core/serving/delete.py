"""Delete a server and its dependents, and wait until its pods are gone."""

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import CANARY_LABEL
from airflow_provider_konduktor._core.manifests.servers.canary import canary_name
from airflow_provider_konduktor._core.monitor.pod_cache import wait_for_pods
from airflow_provider_konduktor._core.serving import canary_traffic, dependents, lookup
from airflow_provider_konduktor._core.serving.cache import DeploymentCache, deployments_of
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import HASH_LABEL, DeploymentState
from airflow_provider_konduktor.exceptions import SpecError


async def delete_server(cluster: Cluster, ref: RolloutRef) -> bool:
    """Delete the server and return whether it existed. Raise SpecError if this provider did not create it."""
    if live := await cluster.find("Deployment", ref.namespace, ref.name):
        state = DeploymentState(live)
        if not (RolloutHistory.of(live) and dependents.is_ours(live, live)):
            name = f"{ref.namespace}/{ref.name}"
            raise SpecError(f"The Deployment {name} was not made by this provider, so it is left as it is.")
        if stable := state.stable_ref:
            if record := (await lookup.read_history(cluster, stable)).open_canary:
                await canary_traffic.abort(cluster, stable, record.id, "its Deployment was deleted")
            await canary_traffic.remove_weight(cluster, stable)
        await _delete_with_dependents(cluster, live)
        if state.history.canaries and (canary := await lookup.find_canary(cluster, ref)):
            await _delete_with_dependents(cluster, canary)
    pods, _ = await cluster.list("Pod", ref.namespace, HASH_LABEL)
    await _wait_until_gone(cluster, ref, [pod for pod in pods if ref.name in deployments_of(pod)])
    canary_pods = [pod for pod in pods if pod["metadata"]["labels"].get(CANARY_LABEL) == ref.name]
    await _wait_until_gone(cluster, RolloutRef(canary_name(ref.name), ref.namespace), canary_pods)
    return live is not None


async def _wait_until_gone(cluster: Cluster, ref: RolloutRef, pods: list[Object]) -> None:
    # Another run may deploy under the same name meanwhile, so the wait is for these pods only.
    if specs := {pod["metadata"]["uid"]: pod["spec"] for pod in pods}:

        def remaining(cache: DeploymentCache) -> list[Object]:
            return [pod for uid, pod in cache.pods_by_uid.items() if uid in specs]

        await wait_for_pods(DeploymentCache(cluster, ref), specs.values(), "deleted", remaining)


async def remove_ended_canary(client: Client, stable: RolloutRef) -> None:
    """Take the traffic from a canary that was promoted or aborted, and then delete it."""
    live = await lookup.find_canary(client, stable)
    if await canary_traffic.is_open(client, stable, live):
        return
    route = await canary_traffic.find_route(client, stable)
    if live or (route and canary_traffic.weight_of(route)):
        await canary_traffic.remove_weight(client, stable)
    if live:
        await _delete_with_dependents(client, live)


async def _delete_with_dependents(client: Client, live: Object) -> None:
    state = DeploymentState(live)
    # The garbage collector would delete the dependents too, but only after the task has ended.
    existing = await dependents.find_existing(client, state.namespace, state.history.objects)
    await client.delete("Deployment", state.namespace, state.name, live["metadata"]["uid"], "Background")
    await dependents.converge(client, live, [], existing)
    await dependents.delete_secrets(client, state.namespace, state.history.secrets.union(state.history.trash))
