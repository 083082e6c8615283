"""A job's Secrets and Service. Each change tests the owner label first, so it never touches another's."""

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import OWNER_LABEL


async def patch_if_ours(
    client: Client, kind: str, ref: JobRef, owner: str, steps: list[Object]
) -> Object | None:
    """None if there is no such object, or it is not ours."""
    test = {"op": "test", "path": "/metadata/labels/" + OWNER_LABEL.replace("/", "~1"), "value": owner}
    try:
        return await client.patch(kind, ref.namespace, ref.name, [test, *steps])
    except ApiError as error:
        if error.status not in (404, 422):
            raise
        return None


async def adopt_dependents(client: Client, jobset: Object, first_try: bool = False) -> set[str]:
    """Make the JobSet their owner, so that they go when it does. Returns the names of any that it lacks.

    An earlier try may have made some that the JobSet does not use. It takes those too.
    """
    ref, missing = JobRef.of(jobset), set()
    reference = {"apiVersion": conventions.JOBSET_API, "kind": "JobSet", "name": ref.name, "uid": ref.uid}
    steps = [{"op": "add", "path": "/metadata/ownerReferences", "value": [reference]}]
    owner, needed = jobset["metadata"]["labels"][OWNER_LABEL], conventions.needed_dependents(jobset)
    sought = [each for each in conventions.dependents(ref.name) if each[1] in needed or not first_try]
    for kind, name in sought:
        if not await patch_if_ours(client, kind, JobRef(name, ref.namespace), owner, steps):
            missing.add(name)
    if sought:
        await _discard(client, "Service", JobRef(conventions.pending_service(ref.name), ref.namespace), owner)
    return missing & needed


async def delete_unowned_dependents(client: Client, job: JobRef, owner: str) -> None:
    """Those that no JobSet owns."""
    for kind, name in (*conventions.dependents(job.name), ("Service", conventions.pending_service(job.name))):
        await _discard(client, kind, JobRef(name, job.namespace), owner)


async def find_unowned(client: Client, kind: str, ref: JobRef, owner: str) -> Object | None:
    """Its metadata, if it is ours and has no owner."""
    item = await patch_if_ours(client, kind, ref, owner, [])
    return item["metadata"] if item and not item["metadata"].get("ownerReferences") else None


async def _discard(client: Client, kind: str, ref: JobRef, owner: str) -> None:
    if metadata := await find_unowned(client, kind, ref, owner):
        await client.delete(kind, ref.namespace, ref.name, metadata["uid"], "Background")
