"""Delete a JobSet."""

import asyncio

from airflow_provider_konduktor.cluster.pool import Cluster
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.jobs.lookup import find_jobset
from airflow_provider_konduktor.jobs.outcome import JobRef
from airflow_provider_konduktor.jobs.ranks import groups_of
from airflow_provider_konduktor.jobs.view import JobView

MARGIN_SECONDS = 120


async def delete(cluster: Cluster, ref: JobRef) -> None:
    """Its pods get SIGTERM and their grace period. The JobSet stays, being deleted, until they are gone."""
    assert ref.uid is not None
    await cluster.delete("JobSet", ref.namespace, ref.name, ref.uid, "Foreground")


async def delete_and_wait(cluster: Cluster, ref: JobRef) -> None:
    """Return once its pods are gone, so that a successor never runs beside them."""
    if (jobset := await find_jobset(cluster, ref)) is None:
        return
    ref = JobRef.of(jobset)
    await delete(cluster, ref)
    grace = [group.pod_spec.get("terminationGracePeriodSeconds", 30) for group in groups_of(jobset).values()]
    patience = max(grace, default=0) + MARGIN_SECONDS
    wake = asyncio.Event()
    view = JobView(cluster, ref, wake)
    try:
        async with asyncio.timeout(patience):
            with view.watching():
                while not view.is_current or view.exists or view.pod_names:
                    wake.clear()
                    await wake.wait()
    except TimeoutError:
        left = ", ".join(view.pod_names[:5]) or "none"
        raise ClusterError(
            f"{ref.name} was deleted {patience} s ago and has not gone. Pods left: {left}."
        ) from None
