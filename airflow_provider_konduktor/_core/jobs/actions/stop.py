"""Stop a job by deleting its JobSet."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from airflow_provider_konduktor._core.jobs.actions import replace as replacing
from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset, is_owned_by, list_pods
from airflow_provider_konduktor._core.jobs.cache import JobCache
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, JobSummary
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.usage import summarize
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object, pod_templates
from airflow_provider_konduktor._core.monitor.pod_cache import wait_for_pods
from airflow_provider_konduktor._core.pods.pod import has_ended
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


async def delete(cluster: Cluster, ref: JobRef) -> Object | None:
    """Delete and return the job's JobSet, or return None if it has none.

    The pods get SIGTERM and their grace period. The JobSet goes at once: in the foreground, a pod on a dead
    node would keep it for ever.
    """
    return await _delete(cluster, ref, await find_jobset(cluster, ref))


async def _delete(cluster: Cluster, ref: JobRef, jobset: Object | None) -> Object | None:
    """Delete the job, whose JobSet was just read, even if a monitor is replacing that JobSet."""
    delete_jobset = partial(cluster.delete, "JobSet", ref.namespace, ref.name, propagation="Background")
    is_settled = jobset and not (Replacement.of(jobset) or replacing.is_staged(jobset))
    metadata = jobset["metadata"] if jobset else {}
    # If the JobSet has not changed since it was read, no replacement has begun.
    if is_settled and await delete_jobset(metadata["uid"], version=metadata["resourceVersion"]):
        return jobset
    deleted = jobset
    while True:
        if jobset:
            await delete_jobset(jobset["metadata"]["uid"])
            ref = JobRef.of(jobset)
        staged = await replacing.cancel(cluster, ref)
        jobset = await find_jobset(cluster, ref)
        deleted = deleted or jobset or staged
        if jobset is None or is_terminating(jobset):
            return deleted


async def delete_unless_over(cluster: Cluster, ref: JobRef, jobset: Object | None) -> Object | None:
    """Delete and return a live JobSet, or return None. `jobset` is the job's, as it was just read.

    A JobSet that has ended is kept, since it holds no node and someone may want to read its logs.
    """
    if jobset and JobState(jobset, ()).is_over:
        return None
    return await _delete(cluster, ref, jobset)


async def read_usage(cluster: Cluster, jobset: Object) -> JobSummary:
    """Return the summary of a job that was just stopped, with its usage if its pods can still be listed."""
    state = JobState(jobset, ())
    with suppress(ClusterError, TimeoutError):
        async with asyncio.timeout(timings.usage_read_after_stop):
            pods = await list_pods(cluster, state.ref)
        return summarize(JobState(jobset, [(pod, False) for pod in pods]), time.time())
    return replace(summarize(state, time.time()), queued_seconds=None, run_seconds=None, gpu_seconds=None)


async def stop_if_owned(cluster: Cluster, ref: JobRef, owner: str) -> Object | None:
    """Delete and return the JobSet if it is live and has this owner label, or return None.

    The delete is the last request, so that a worker can log it before SIGKILL arrives.
    """
    cluster.trust_credentials()
    if jobset := await find_jobset(cluster, ref):
        if not is_owned_by(jobset, owner):
            return None
        # The Secrets are deleted with the JobSet, and its last lines need their values masked. Cache them.
        template = pod_templates(jobset)[0]
        with suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(timings.secrets_read_before_stop):
                await mask_for(cluster, PodSecrets.of(ref.namespace, ref.name, template))
    return await delete_unless_over(cluster, ref, jobset)


async def delete_and_wait(cluster: Cluster, ref: JobRef) -> bool:
    """Delete the job, wait until its pods are gone or on lost nodes, and return whether it existed."""
    jobset = await delete(cluster, ref)
    if jobset or ref.uid:
        await wait_until_stopped(cluster, JobRef.of(jobset) if jobset else ref)
    return bool(jobset)


async def wait_until_stopped(cluster: Cluster, ref: JobRef) -> list[Object]:
    """Wait until a job that was deleted or has failed has only pods on lost nodes, and return those.

    The wait keeps the task's next job from running beside this one.
    """

    def remaining(cache: JobCache) -> list[Object]:
        # A JobSet that has failed keeps the pods that have ended.
        return [pod for pod in cache.pods if not (cache.exists and has_ended(pod))]

    if not (pods := await list_pods(cluster, ref)):
        return []
    return await wait_for_pods(JobCache(cluster, ref), [pod["spec"] for pod in pods], "deleted", remaining)


async def wait_for_lost_pods(cluster: Cluster, ref: JobRef) -> None:
    """Wait, however long it takes, until every pod of a deleted job is known to have ended."""
    with JobCache(cluster, ref) as cache:
        await cache.wait_until(lambda: cache.is_synced and all(map(has_ended, cache.pods)))
