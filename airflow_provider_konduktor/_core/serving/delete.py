"""Remove a server with all that it has, and wait for its pods to go."""

from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.monitor.deletion import wait_for_pods
from airflow_provider_konduktor._core.serving import dependents
from airflow_provider_konduktor._core.serving.cache import DeploymentCache, deployments_of
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import HASH_LABEL
from airflow_provider_konduktor.exceptions import SpecError


async def delete_server(cluster: Cluster, ref: RolloutRef) -> bool:
    """False if there was no Deployment."""
    if live := await cluster.find("Deployment", ref.namespace, ref.name):
        if not ((history := RolloutHistory.of(live)) and dependents.is_ours(live, live)):
            raise SpecError(
                f"The Deployment {ref.namespace}/{ref.name} was not made by this provider, "
                "so it is left as it is."
            )
        await cluster.delete("Deployment", ref.namespace, ref.name, live["metadata"]["uid"], "Background")
        # Kubernetes would collect these too, but only after the task has ended.
        await dependents.converge(
            cluster, live, [], await dependents.find_all(cluster, ref.namespace, history.objects)
        )
        secrets = [name for kind, name in history.objects if kind == "Secret"]
        await dependents.delete_secrets(cluster, ref.namespace, [*secrets, *history.trash])
    pods, _ = await cluster.list("Pod", ref.namespace, HASH_LABEL)
    # Another run may deploy under the same name meanwhile, so only these pods are waited for.
    if specs := {pod["metadata"]["uid"]: pod["spec"] for pod in pods if ref.name in deployments_of(pod)}:
        cache = DeploymentCache(cluster, ref)
        await wait_for_pods(
            cache, specs.values(), "deleted", lambda _: specs.keys().isdisjoint(cache.pods_by_uid)
        )
    return live is not None
