"""Read jobs and their logs once, without watching them."""

from collections import defaultdict
from collections.abc import Container

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.ranks import belongs_to
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, NotFound
from airflow_provider_konduktor._core.manifests.conventions import JOBSET_NAME_LABEL, Object
from airflow_provider_konduktor._core.manifests.identity import OWNER_LABEL
from airflow_provider_konduktor._core.pods.log_tail import last_lines_by_rank, lowest_ranks, tail
from airflow_provider_konduktor._core.pods.result import without_frames


async def find_jobset(client: Client, ref: JobRef) -> Object | None:
    """Return the JobSet, or None if it does not exist or has another UID than `ref` asks for."""
    jobset = await client.find("JobSet", ref.namespace, ref.name)
    return jobset if jobset and ref.matches(jobset) else None


async def find_owned(client: Client, ref: JobRef, owner: str) -> Object | None:
    """Return the JobSet if it exists and has this owner label."""
    jobset = await find_jobset(client, ref)
    return jobset if jobset and is_owned_by(jobset, owner) else None


def is_owned_by(jobset: Object, owner: str) -> bool:
    return bool(jobset["metadata"].get("labels", {}).get(OWNER_LABEL) == owner)


async def list_pods(client: Client, ref: JobRef) -> list[Object]:
    """Return the pods of all the job's JobSets."""
    pods, _ = await client.list("Pod", ref.namespace, f"{JOBSET_NAME_LABEL}={ref.name}")
    return [pod for pod in pods if belongs_to(pod, ref.uid)]


async def get_state(client: Client, ref: JobRef) -> JobState | None:
    """Return the job's state from its JobSet and pods alone, or None if there is no such JobSet."""
    if (jobset := await find_jobset(client, ref)) is None:
        return None
    return JobState(jobset, [(pod, False) for pod in await list_pods(client, JobRef.of(jobset))])


async def list_states(client: Client, namespace: str, selector: str) -> list[JobState]:
    """Return the state of each JobSet that matches a label selector."""
    jobsets, _ = await client.list("JobSet", namespace, selector)
    pods: defaultdict[str, list[tuple[Object, bool]]] = defaultdict(list)
    for pod in (await client.list("Pod", namespace, JOBSET_NAME_LABEL))[0]:
        pods[pod["metadata"]["labels"][JOBSET_NAME_LABEL]].append((pod, False))
    return [JobState(jobset, pods[jobset["metadata"]["name"]]) for jobset in jobsets]


async def rank_log(client: Client, ref: JobRef, number: int, count: int | None) -> list[str]:
    """Return the last `count` lines of the rank's current pod, or all its lines if `count` is None."""
    if (state := await get_state(client, ref)) is None:
        raise NotFound(f"There is no JobSet {ref.namespace}/{ref.name}.")
    ranks = [rank for rank in state.ranks if rank.number == number]
    if not ranks:
        raise NotFound(f"{ref.name} has no pod for rank {number}, so there is no log to read.")
    pod = ranks[-1]
    try:
        return without_frames(await tail(client, pod.log_source(), count))
    except ApiError as error:
        # The read comes before this check, since the pod's status can lag behind its log.
        if error.status == 400 and pod.main_container not in pod.containers_with_logs:
            return []
        raise


async def unstreamed_last_lines(
    client: Client, jobset: Object, streamed: Container[int]
) -> dict[str, list[str]]:
    """Return the last lines of the ranks that were not streamed, for a job that is being stopped."""
    state = JobState(jobset, [(pod, False) for pod in await list_pods(client, JobRef.of(jobset))])
    ranks = [rank for rank in state.ranks if rank.number not in streamed and not rank.marked_lost_at]
    return await last_lines_by_rank(client, lowest_ranks(ranks))
