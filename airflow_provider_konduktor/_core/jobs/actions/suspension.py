"""Suspend and resume a JobSet.

Kueue would undo a change to `spec.suspend`, so a queued job is suspended by deactivating its Workload.
"""

import asyncio
from contextlib import suppress

from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset
from airflow_provider_konduktor._core.jobs.cache import JobCache
from airflow_provider_konduktor._core.jobs.status.kueue import JOB_UID_LABEL, Workload, may_be_queued
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.state import SUSPENDED, JobState
from airflow_provider_konduktor._core.kube.errors import ApiError, NotFound
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object, pod_specs
from airflow_provider_konduktor._core.manifests.identity import HELD_ANNOTATION
from airflow_provider_konduktor._core.monitor.pod_cache import wait_for_pods
from airflow_provider_konduktor._core.timings import timings


async def suspend(cluster: Cluster, ref: JobRef) -> str:
    """Suspend the job, wait until none of its pods runs, and return a sentence for the log."""
    state = await _read_state(cluster, ref)
    if state.is_over:
        return f"{ref.name} is {state.phase}, so there is nothing to suspend."
    if state.replacement:
        await _set_held(cluster, state, "true")
    workload = await set_active(cluster, state, active=False)
    # Until the controllers have seen the change, a job that has no pods may be about to get some.
    with suppress(TimeoutError):
        async with asyncio.timeout(timings.suspend_confirm_timeout):
            while not await _is_suspension_observed(cluster, state.ref, bool(workload)):  # noqa: ASYNC110
                await asyncio.sleep(0.2)
    await wait_for_pods(JobCache(cluster, state.ref), pod_specs(state.jobset), "suspended", _still_running)
    return f"{ref.name} is suspended, and its pods have stopped."


async def resume(cluster: Cluster, ref: JobRef) -> str:
    """Resume the job without waiting for its pods, and return a sentence for the log."""
    state = await _read_state(cluster, ref)
    if state.is_over:
        return f"{ref.name} is {state.phase}, so there is nothing to resume."
    await _set_held(cluster, state, None)
    if state.replacement:
        return f"{ref.name} is resumed, and starts again when it has a new JobSet."
    if workload := await set_active(cluster, state, active=True):
        return f"{ref.name} is active in the queue {workload.queue}, and runs when Kueue admits it."
    return f"{ref.name} is resumed."


async def _read_state(cluster: Cluster, ref: JobRef) -> JobState:
    if (jobset := await find_jobset(cluster, ref)) is None:
        raise NotFound(f"There is no JobSet {ref.namespace}/{ref.name}.")
    return JobState(jobset, ())


async def _set_held(cluster: Cluster, state: JobState, value: str | None) -> None:
    """Keep a JobSet from being replaced by one that runs, or with None allow that again."""
    if state.jobset["metadata"].get("annotations", {}).get(HELD_ANNOTATION) != value:
        patch = {"metadata": {"uid": state.jobset_uid, "annotations": {HELD_ANNOTATION: value}}}
        await cluster.patch("JobSet", state.ref.namespace, state.ref.name, patch)


async def set_active(cluster: Cluster, state: JobState, active: bool) -> Workload | None:
    """Patch the job's Workload and return it, or patch the JobSet if there is no Workload."""
    if workload := await find_workload(cluster, state):
        kind, item, spec = "Workload", workload.item, {"active": active}
    else:
        kind, item, spec = "JobSet", state.jobset, {"suspend": not active}
    # The uid makes the patch fail on a later object of the same name.
    patch = {"metadata": {"uid": item["metadata"]["uid"]}, "spec": spec}
    await cluster.patch(kind, state.ref.namespace, item["metadata"]["name"], patch)
    return workload


async def find_workload(cluster: Cluster, state: JobState) -> Workload | None:
    async def read() -> Workload | None:
        items, _ = await cluster.list("Workload", state.ref.namespace, f"{JOB_UID_LABEL}={state.jobset_uid}")
        return Workload.latest(items)

    if not may_be_queued(state.jobset):
        return None
    try:
        workload = await read()
    except ApiError as error:
        if error.status == 404 or (error.status == 403 and not state.queue):
            return None
        raise
    # Kueue creates the Workload a moment after the JobSet appears.
    with suppress(TimeoutError):
        async with asyncio.timeout(timings.kueue_reaction):
            while workload is None and state.queue and state.phase == SUSPENDED:
                await asyncio.sleep(0.2)
                workload = await read()
    return workload


async def _is_suspension_observed(cluster: Cluster, ref: JobRef, queued: bool) -> bool:
    """Return whether the JobSet controller has suspended the job, and Kueue has released its quota."""
    jobset = await find_jobset(cluster, ref)
    if jobset is None or (state := JobState(jobset, ())).is_over:
        return True
    if condition(jobset, SUSPENDED).get("status") != "True":
        return False
    workload = await find_workload(cluster, state) if queued else None
    return not (workload and workload.true_condition("QuotaReserved"))


def _still_running(cache: JobCache) -> list[Object] | None:
    state = cache.state()
    if state is None or state.is_over:
        return []
    return [rank.item for rank in state.live_pods] if state.phase == SUSPENDED else None
