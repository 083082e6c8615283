"""Remove a server with all that it has, and wait for its pods to go."""

import asyncio

from airflow_provider_konduktor._core.jobs.status.wait_reasons import describe_stuck
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.serving import dependents
from airflow_provider_konduktor._core.serving.cache import DeploymentCache, deployments_of
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.state import HASH_LABEL
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError, SpecError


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
    await _wait_for(cluster, ref, [each for each in pods if ref.name in deployments_of(each)])
    return live is not None


async def _wait_for(cluster: Cluster, ref: RolloutRef, pods: list[Object]) -> None:
    """Only these, since another run may deploy under the same name meanwhile."""
    retry_timeout = (
        max((each["spec"]["terminationGracePeriodSeconds"] for each in pods), default=0)
        + timings.pod_deletion_margin
    )
    wake, uids = asyncio.Event(), {each["metadata"]["uid"] for each in pods}
    alarm = DeploymentCache(cluster, ref, wake)
    try:
        async with asyncio.timeout(retry_timeout):
            with alarm.watching():
                while uids and not (alarm.is_current and uids.isdisjoint(alarm.pods)):
                    wake.clear()
                    await wake.wait()
    except TimeoutError:
        cause = alarm.trouble or " ".join(map(describe_stuck, list(alarm.pods.values())[:5]))
        raise ClusterError(
            f"{ref.name} was deleted {retry_timeout} s ago and has not stopped. {cause}"
        ) from None
