"""Manage a job's Secrets and Services.

Every request here is a JSON patch that first tests the owner label, or follows such a patch. An object of the
same name that belongs to another task is therefore never changed.
"""

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object, pending_service
from airflow_provider_konduktor._core.manifests.identity import OWNER_LABEL


def owner_reference(owner: Object) -> Object:
    """Return a reference to a JobSet, or to the Secret that owns a job's objects between two JobSets."""
    # An object from a list has no kind, and only a Secret has data.
    version, kind = ("v1", "Secret") if "data" in owner else (conventions.JOBSET_API, "JobSet")
    return {"apiVersion": version, "kind": kind} | {key: owner["metadata"][key] for key in ("name", "uid")}


async def patch_if_ours(client: Client, kind: str, ref: JobRef, owner: str, *steps: Object) -> Object | None:
    """Apply JSON patch steps and return the object, or return None if it is missing or is not `owner`'s."""
    test = {"op": "test", "path": "/metadata/labels/" + OWNER_LABEL.replace("/", "~1"), "value": owner}
    try:
        return await client.patch(kind, ref.namespace, ref.name, [test, *steps])
    except ApiError as error:
        if error.status not in (404, 422):
            raise
        return None


async def set_owner_of_dependents(client: Client, jobset: Object, first_try: bool = False) -> set[str]:
    """Make the JobSet the owner of its Secrets and Service, and return the names of any that it lacks.

    Kubernetes then deletes them with the JobSet. An earlier try may have created some that the JobSet does
    not use, so unless this is the `first_try`, those are adopted too.
    """
    ref = JobRef.of(jobset)
    set_owner = {"op": "add", "path": "/metadata/ownerReferences", "value": [owner_reference(jobset)]}
    owner, needed = jobset["metadata"]["labels"][OWNER_LABEL], conventions.needed_dependents(jobset)
    to_adopt = [
        (kind, name) for kind, name in conventions.dependents(ref.name) if name in needed or not first_try
    ]
    missing = set()
    for kind, name in to_adopt:
        if not await patch_if_ours(client, kind, JobRef(name, ref.namespace), owner, set_owner):
            missing.add(name)
    if to_adopt:
        await delete_if_unowned(client, "Service", JobRef(pending_service(ref.name), ref.namespace), owner)
    return missing & needed


async def delete_unowned_dependents(client: Client, job: JobRef, owner: str) -> None:
    """Delete those of a job's Secrets and Services that no JobSet owns."""
    for kind, name in (*conventions.dependents(job.name), ("Service", pending_service(job.name))):
        await delete_if_unowned(client, kind, JobRef(name, job.namespace), owner)


async def find_unowned(client: Client, kind: str, ref: JobRef, owner: str) -> Object | None:
    """Return the object's metadata if it has this owner label and no ownerReferences."""
    item = await patch_if_ours(client, kind, ref, owner)
    return item["metadata"] if item and not item["metadata"].get("ownerReferences") else None


async def delete_if_unowned(client: Client, kind: str, ref: JobRef, owner: str) -> None:
    if metadata := await find_unowned(client, kind, ref, owner):
        await client.delete(kind, ref.namespace, ref.name, metadata["uid"], "Background")
