"""Suspend and resume a JobSet. Kueue would undo a change to the JobSet, so there its Workload is switched."""

import asyncio
from contextlib import suppress

from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset
from airflow_provider_konduktor._core.jobs.status.kueue import JOB_UID_LABEL, Workload, may_be_queued
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.state import SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.watch.cache import JobCache
from airflow_provider_konduktor._core.kube.errors import ApiError, NotFound
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import pod_specs
from airflow_provider_konduktor._core.monitor.deletion import wait_for_pods
from airflow_provider_konduktor._core.timings import timings


async def suspend(cluster: Cluster, ref: JobRef) -> str:
    """Return once no pod runs, with a sentence that says what was done."""
    state = await _state_of(cluster, ref)
    if state.is_over:
        return f"{ref.name} is {state.phase}, so there is nothing to suspend."
    workload = await _switch(cluster, state, on=False)
    # Until the controllers have acted, a job with no pods may be about to get them.
    with suppress(TimeoutError):
        async with asyncio.timeout(timings.suspend_confirm_timeout):
            while not await _is_acted_on(cluster, state.ref, queued=bool(workload)):  # noqa: ASYNC110
                await asyncio.sleep(0.2)
    await wait_for_pods(JobCache(cluster, state.ref), pod_specs(state.jobset), "suspended", _is_at_rest)
    return f"{ref.name} is suspended, and its pods have stopped."


async def resume(cluster: Cluster, ref: JobRef) -> str:
    state = await _state_of(cluster, ref)
    if state.is_over:
        return f"{ref.name} is {state.phase}, so there is nothing to resume."
    if workload := await _switch(cluster, state, on=True):
        return f"{ref.name} is active in the queue {workload.queue}, and runs when Kueue admits it."
    return f"{ref.name} is resumed."


async def _state_of(cluster: Cluster, ref: JobRef) -> JobState:
    if (jobset := await find_jobset(cluster, ref)) is None:
        raise NotFound(f"There is no JobSet {ref.namespace}/{ref.name}.")
    return JobState(jobset, ())


async def _switch(cluster: Cluster, state: JobState, on: bool) -> Workload | None:
    if workload := await _workload_of(cluster, state):
        kind, item, spec = "Workload", workload.item, {"active": on}
    else:
        kind, item, spec = "JobSet", state.jobset, {"suspend": not on}
    # With the uid, the API server refuses it for a later object of the same name.
    patch = {"metadata": {"uid": item["metadata"]["uid"]}, "spec": spec}
    await cluster.patch(kind, state.ref.namespace, item["metadata"]["name"], patch)
    return workload


async def _workload_of(cluster: Cluster, state: JobState) -> Workload | None:
    async def look() -> Workload | None:
        selector = f"{JOB_UID_LABEL}={state.ref.uid}"
        return Workload.latest((await cluster.list("Workload", state.ref.namespace, selector))[0])

    if not may_be_queued(state.jobset):
        return None
    try:
        workload = await look()
    except ApiError as error:
        if error.status == 404 or (error.status == 403 and not state.queue):
            return None
        raise
    # Kueue makes it a moment after the JobSet.
    with suppress(TimeoutError):
        async with asyncio.timeout(timings.kueue_reaction):
            while workload is None and state.queue and state.phase == SUSPENDED:
                await asyncio.sleep(0.2)
                workload = await look()
    return workload


async def _is_acted_on(cluster: Cluster, ref: JobRef, queued: bool) -> bool:
    jobset = await find_jobset(cluster, ref)
    if jobset is None or (state := JobState(jobset, ())).is_over:
        return True
    if condition(jobset, SUSPENDED).get("status") != "True":
        return False
    workload = await _workload_of(cluster, state) if queued else None
    return not (workload and workload.holds("QuotaReserved"))


def _is_at_rest(cache: JobCache) -> bool:
    state = cache.state()
    if state is None or state.is_over:
        return True
    return state.phase == SUSPENDED and all(rank.gone or rank.has_ended for rank in state.all_ranks)
