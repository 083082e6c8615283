"""Stop a job by deleting its JobSet."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset, find_owned, list_pods
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, JobSummary
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.cache import JobCache
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object, pod_specs, pod_templates
from airflow_provider_konduktor._core.monitor.pod_cache import wait_for_pods
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


async def delete(cluster: Cluster, ref: JobRef) -> None:
    """Delete the JobSet in the foreground, so that it stays, terminating, until its pods are gone.

    The pods get SIGTERM and their grace period.
    """
    assert ref.uid is not None
    await cluster.delete("JobSet", ref.namespace, ref.name, ref.uid, "Foreground")


async def delete_unless_over(cluster: Cluster, jobset: Object | None) -> Object | None:
    """Delete and return a live JobSet, or return None.

    A JobSet that has ended is kept, since it holds no node and someone may want to read its logs.
    """
    if jobset is None or JobState(jobset, ()).is_over:
        return None
    await delete(cluster, JobRef.of(jobset))
    return jobset


async def read_usage(cluster: Cluster, jobset: Object) -> JobSummary:
    """Return the summary of a job that was just stopped, with its usage if its pods can still be listed."""
    state = JobState(jobset, ())
    with suppress(ClusterError, TimeoutError):
        async with asyncio.timeout(timings.usage_read_after_stop):
            pods = await list_pods(cluster, state.ref)
        return JobState(jobset, [(pod, False) for pod in pods]).summary(time.time())
    return replace(state.summary(time.time()), queued_seconds=None, run_seconds=None, gpu_seconds=None)


async def stop_if_owned(cluster: Cluster, ref: JobRef, owner: str) -> Object | None:
    """Delete and return the JobSet if it is live and has this owner label, or return None.

    The delete is the last request, so that a worker can log it before SIGKILL arrives.
    """
    cluster.trust_credentials()
    if jobset := await find_owned(cluster, ref, owner):
        # The Secrets are deleted with the JobSet, and its last lines need their values masked. Cache them.
        template = pod_templates(jobset)[0]
        with suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(timings.secrets_read_before_stop):
                await mask_for(cluster, PodSecrets.of(ref.namespace, ref.name, template))
    return await delete_unless_over(cluster, jobset)


async def delete_and_wait(cluster: Cluster, ref: JobRef) -> bool:
    """Delete the JobSet, wait until its pods are gone, and return whether it existed.

    The wait keeps the task's next job from running beside this one.
    """
    if jobset := await find_jobset(cluster, ref):
        ref, specs = JobRef.of(jobset), pod_specs(jobset)
        await delete(cluster, ref)
    else:
        # A JobSet that someone deleted in the background is gone before its pods are.
        specs = [pod["spec"] for pod in await list_pods(cluster, ref)] if ref.uid else []
    if jobset or specs:
        cache = JobCache(cluster, ref)
        await wait_for_pods(cache, specs, "deleted", lambda _: not (cache.exists or cache.pods))
    return bool(jobset)
