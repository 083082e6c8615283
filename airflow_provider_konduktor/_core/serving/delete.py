"""Delete a server and its dependents, and wait until its pods are gone."""

from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.pod_cache import wait_for_pods
from airflow_provider_konduktor._core.serving import dependents
from airflow_provider_konduktor._core.serving.cache import DeploymentCache, deployments_of
from airflow_provider_konduktor._core.serving.history import RolloutHistory, secret_names
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import HASH_LABEL
from airflow_provider_konduktor.exceptions import SpecError


async def delete_server(cluster: Cluster, ref: RolloutRef) -> bool:
    """Delete the server and return whether it existed. Raise SpecError if this provider did not create it."""
    if live := await cluster.find("Deployment", ref.namespace, ref.name):
        history = RolloutHistory.of(live)
        if not (history and dependents.is_ours(live, live)):
            name = f"{ref.namespace}/{ref.name}"
            raise SpecError(f"The Deployment {name} was not made by this provider, so it is left as it is.")
        await cluster.delete("Deployment", ref.namespace, ref.name, live["metadata"]["uid"], "Background")
        # The garbage collector would delete the dependents too, but only after the task has ended.
        existing = await dependents.find_existing(cluster, ref.namespace, history.objects)
        await dependents.converge(cluster, live, [], existing)
        await dependents.delete_secrets(cluster, ref.namespace, secret_names(history.objects) + history.trash)
    pods, _ = await cluster.list("Pod", ref.namespace, HASH_LABEL)
    # Another run may deploy under the same name meanwhile, so the wait is for these pods only.
    if specs := {pod["metadata"]["uid"]: pod["spec"] for pod in pods if ref.name in deployments_of(pod)}:

        def remaining(cache: DeploymentCache) -> list[Object]:
            return [pod for uid, pod in cache.pods_by_uid.items() if uid in specs]

        await wait_for_pods(DeploymentCache(cluster, ref), specs.values(), "deleted", remaining)
    return live is not None
