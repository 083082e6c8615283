"""Create a job's objects so that doing it twice, or being cut off, never makes two jobs."""

from contextlib import suppress

from airflow_provider_konduktor.cluster.client import ApiError, Client, path_of
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.jobs.outcome import JobRef
from airflow_provider_konduktor.manifests import conventions
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.manifests.identity import OWNER_LABEL

STRICT = {"fieldValidation": "Strict"}


async def submit(client: Client, objects: list[Object]) -> JobRef:
    """The JobSet is the last of `objects`. The others must exist before its pods start."""
    *dependents, jobset = objects
    created: list[Object] = []
    try:
        for item in dependents:
            created.append(await _create_dependent(client, item))
        jobset = await _create_jobset(client, jobset)
    except ClusterError as error:
        # After no answer the JobSet may exist all the same, and then it needs them.
        if not (isinstance(error, ApiError) and error.passing):
            await _discard(client, created)
        raise
    await own_dependents(client, jobset)
    return JobRef.of(jobset)


async def find_own(client: Client, namespace: str, name: str, owner: str) -> Object | None:
    jobset = await client.find("JobSet", namespace, name)
    return jobset if jobset and jobset["metadata"].get("labels", {}).get(OWNER_LABEL) == owner else None


async def own_dependents(client: Client, jobset: Object) -> None:
    """Make the JobSet the owner of its Secrets and Service, so that they go when it does."""
    metadata = jobset["metadata"]
    name, namespace = metadata["name"], metadata["namespace"]
    owner = {"apiVersion": conventions.JOBSET_API, "kind": "JobSet", "name": name, "uid": metadata["uid"]}
    patch = [_still_ours(jobset), {"op": "add", "path": "/metadata/ownerReferences", "value": [owner]}]
    for kind, dependent in conventions.dependents(name):
        try:
            await client.request("PATCH", path_of(kind, namespace, dependent), patch)
        except ApiError as error:
            if error.status not in (404, 422):  # The job has no such object, or it is not ours.
                raise


async def _create(client: Client, item: Object) -> Object | None:
    """None if the name is taken, as it is when an earlier request succeeded and its reply was lost."""
    try:
        return await client.request(
            "POST", path_of(item["kind"], item["metadata"]["namespace"]), item, STRICT
        )
    except ApiError as error:
        if error.status == 409:
            return None
        raise


async def _create_dependent(client: Client, item: Object) -> Object:
    if created := await _create(client, item):
        return created
    # An earlier try made it, and the files may have changed since.
    content = [
        {"op": "add", "path": f"/{key}", "value": item[key]} for key in ("data", "stringData") if key in item
    ]
    path = path_of(item["kind"], item["metadata"]["namespace"], item["metadata"]["name"])
    try:
        return await client.request("PATCH", path, [_still_ours(item), *content])
    except ApiError as error:
        raise (_taken(item) if error.status == 422 else error) from None


async def _create_jobset(client: Client, item: Object) -> Object:
    metadata = item["metadata"]
    jobset = await _create(client, item) or await find_own(
        client, metadata["namespace"], metadata["name"], metadata["labels"][OWNER_LABEL]
    )
    if jobset is None:
        raise _taken(item)
    return jobset


async def _discard(client: Client, created: list[Object]) -> None:
    for item in created:
        metadata = item["metadata"]
        with suppress(ClusterError):  # The first refusal is the one to report.
            await client.delete(
                item["kind"], metadata["namespace"], metadata["name"], metadata["uid"], "Background"
            )


def _still_ours(item: Object) -> Object:
    """A step of a JSON patch that fails the whole patch on someone else's object."""
    path = "/metadata/labels/" + OWNER_LABEL.replace("/", "~1")
    return {"op": "test", "path": path, "value": item["metadata"]["labels"][OWNER_LABEL]}


def _taken(item: Object) -> ClusterError:
    return ClusterError(
        f"A {item['kind']} named {item['metadata']['name']} exists, and it is not this task's."
    )
