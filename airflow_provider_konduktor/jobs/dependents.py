"""A job's Secrets and Service. Each change tests the owner label first, so it never touches another's."""

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.cluster.errors import ApiError
from airflow_provider_konduktor.jobs.outcome import JobRef
from airflow_provider_konduktor.manifests import conventions
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.manifests.identity import OWNER_LABEL


async def patch_if_ours(
    client: Client, kind: str, ref: JobRef, owner: str, steps: list[Object]
) -> Object | None:
    """None if there is no such object, or it is not ours. The Role needs no right to read a Secret."""
    test = {"op": "test", "path": "/metadata/labels/" + OWNER_LABEL.replace("/", "~1"), "value": owner}
    try:
        return await client.patch(kind, ref.namespace, ref.name, [test, *steps])
    except ApiError as error:
        if error.status not in (404, 422):
            raise
        return None


async def own_dependents(client: Client, jobset: Object) -> set[str]:
    """Make the JobSet their owner, so that they go when it does. Returns the names of any that it lacks."""
    ref, missing = JobRef.of(jobset), set()
    reference = {"apiVersion": conventions.JOBSET_API, "kind": "JobSet", "name": ref.name, "uid": ref.uid}
    steps = [{"op": "add", "path": "/metadata/ownerReferences", "value": [reference]}]
    owner, needed = jobset["metadata"]["labels"][OWNER_LABEL], conventions.needed_dependents(jobset)
    for kind, name in conventions.dependents(ref.name):
        if name in needed and not await patch_if_ours(
            client, kind, JobRef(name, ref.namespace), owner, steps
        ):
            missing.add(name)
    return missing


async def discard_dependents(client: Client, job: JobRef, owner: str) -> None:
    """Those that no JobSet owns."""
    for kind, name in conventions.dependents(job.name):
        item = await patch_if_ours(client, kind, JobRef(name, job.namespace), owner, [])
        if item and not item["metadata"].get("ownerReferences"):
            await client.delete(kind, job.namespace, name, item["metadata"]["uid"], "Background")
