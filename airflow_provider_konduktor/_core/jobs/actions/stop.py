"""Delete a JobSet, and wait for its pods to go."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset, find_own, pods_of
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, JobSummary
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.cache import JobCache
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object, pod_specs
from airflow_provider_konduktor._core.monitor.deletion import wait_for_pods
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


async def delete(cluster: Cluster, ref: JobRef) -> None:
    """Its pods get SIGTERM and their grace period. The JobSet stays, being deleted, until they are gone."""
    assert ref.uid is not None
    await cluster.delete("JobSet", ref.namespace, ref.name, ref.uid, "Foreground")


async def delete_unless_over(cluster: Cluster, jobset: Object | None) -> Object | None:
    """`jobset`, if that stopped it. One that has ended by itself holds no node, and is someone's to read."""
    if jobset is None or (state := JobState(jobset, ())).is_over:
        return None
    await delete(cluster, state.ref)
    return jobset


async def usage_of(cluster: Cluster, jobset: Object) -> JobSummary:
    """Of one that has just been stopped, while its pods can still tell."""
    state = JobState(jobset, ())
    with suppress(ClusterError, TimeoutError):
        async with asyncio.timeout(timings.usage_read_after_stop):
            pods = await pods_of(cluster, state.ref)
        return JobState(jobset, [(pod, False) for pod in pods]).summary(time.time())
    return replace(state.summary(time.time()), queued_seconds=None, run_seconds=None, gpu_seconds=None)


async def stop_own(cluster: Cluster, ref: JobRef, owner: str) -> Object | None:
    """It ends with the delete, so that the log can tell of that before SIGKILL."""
    cluster.trust_credentials()
    if jobset := await find_own(cluster, ref, owner):
        await _learn_secrets(cluster, jobset)
    return await delete_unless_over(cluster, jobset)


async def _learn_secrets(cluster: Cluster, jobset: Object) -> None:
    """They go with the JobSet, and its last lines cannot be shown without them."""
    ref, pod = JobRef.of(jobset), jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    with suppress(ClusterError, TimeoutError):
        async with asyncio.timeout(timings.secrets_read_before_stop):
            await mask_for(cluster, PodSecrets.of(ref.namespace, ref.name, pod))


async def delete_and_wait(cluster: Cluster, ref: JobRef) -> bool:
    """Return once its pods are gone, so that no successor runs beside them. False if there was none."""
    if jobset := await find_jobset(cluster, ref):
        ref, specs = JobRef.of(jobset), pod_specs(jobset)
        await delete(cluster, ref)
    else:
        # A JobSet that was deleted in the background goes before its pods do.
        specs = [pod["spec"] for pod in await pods_of(cluster, ref)] if ref.uid else []
    if jobset or specs:
        await wait_for_pods(
            JobCache(cluster, ref), specs, "deleted", lambda cache: not (cache.exists or cache.pods)
        )
    return bool(jobset)
