"""Create a job's objects so that doing it twice, or being cut off, never makes two jobs."""

from collections.abc import Collection
from contextlib import suppress

from airflow_provider_konduktor._core.errors import rejection
from airflow_provider_konduktor._core.jobs.actions.dependents import (
    adopt_dependents,
    delete_unowned_dependents,
    patch_if_ours,
)
from airflow_provider_konduktor._core.jobs.actions.lookup import find_own
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.client import STRICT, Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests.conventions import Object, pending_service
from airflow_provider_konduktor._core.manifests.identity import OWNER_LABEL
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError


async def submit(client: Client, objects: list[Object]) -> JobRef:
    """The JobSet is the last of `objects`. The others must exist before its pods start."""
    *dependents, wanted = objects
    ref, owner = _address(wanted)
    try:
        first_try = not dependents or await _mark_as_pending(client, dependents[0], ref)
        for item in dependents:
            await _create_dependent(client, item)
        if not (jobset := await _create(client, wanted) or await find_own(client, ref, owner)):
            raise _taken(wanted)
    except KonduktorError as error:
        if not (isinstance(error, ApiError) and error.retryable):
            with suppress(ClusterError):  # The first refusal is the one to report.
                await _discard_unless_created(client, ref, owner)
        raise
    await adopt_dependents(client, jobset, first_try)
    return JobRef.of(jobset)


async def repair(client: Client, jobset: Object, objects: list[Object], missing: Collection[str]) -> set[str]:
    """Create those of `objects` that are `missing`. Returns the names of any that still are."""
    for item in objects[:-1]:
        if item["metadata"]["name"] in missing:
            await _create_dependent(client, item)
    return await adopt_dependents(client, jobset)


async def _mark_as_pending(client: Client, first: Object, job: JobRef) -> bool:
    """Returns whether the mark is new."""
    metadata = first["metadata"] | {"name": pending_service(job.name)}
    mark = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}}
    try:
        return bool(await _create(client, mark))
    except ApiError as error:
        if error.status != 403:  # A quota or a policy against Services is no reason to refuse the job.
            raise
        return False


async def _discard_unless_created(client: Client, ref: JobRef, owner: str) -> None:
    """A quota can refuse the repeat of a request that succeeded and whose reply was lost."""
    jobset = None
    with suppress(ClusterError):
        jobset = await find_own(client, ref, owner)
    if jobset is None:
        await delete_unowned_dependents(client, ref, owner)


async def _create(client: Client, item: Object) -> Object | None:
    """None if the name is taken, as it is when an earlier request succeeded and its reply was lost."""
    path = await client.path(item["kind"], item["metadata"]["namespace"])
    try:
        return await client.request("POST", path, item, STRICT)
    except ApiError as error:
        if error.status == 409 and not error.retryable:
            return None
        if error.is_invalid:
            raise rejection(f"the job's {item['kind']}", error) from None
        raise


async def _create_dependent(client: Client, item: Object) -> None:
    if await _create(client, item):
        return
    # An earlier try made it, and the files may have changed since.
    content = [
        {"op": "add", "path": f"/{key}", "value": item[key]} for key in ("data", "stringData") if key in item
    ]
    if not await patch_if_ours(client, item["kind"], *_address(item), content):
        raise _taken(item)


def _address(item: Object) -> tuple[JobRef, str]:
    metadata = item["metadata"]
    return JobRef(metadata["name"], metadata["namespace"]), metadata["labels"][OWNER_LABEL]


def _taken(item: Object) -> ClusterError:
    return ClusterError(
        f"A {item['kind']} named {item['metadata']['name']} exists, and it is not this task's."
    )
