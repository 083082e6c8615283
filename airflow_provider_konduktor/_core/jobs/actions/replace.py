"""Replace a JobSet with another of the same name, so that a crash at any step leaves at most one job.

The API server keeps two JobSets from having one name, but between the delete and the create there is none.
For that time the next manifest is kept in the Secret `<job>-replacement`, called the staging Secret here. It
owns the job's other objects, and at first the new JobSet too. So deleting it stops the job, whatever step a
slow or crashed monitor has reached. Each step is safe to repeat, and safe for two monitors to take at once.

    1. Create the staging Secret, owned by the old JobSet. If the job is stopped now, both go.
    2. Remove that owner, and make the Secret the owner of the job's Secrets and Services.
    3. Delete the old JobSet.
    4. Create the new JobSet, owned by the Secret.
    5. Make the new JobSet the owner of everything, and delete the Secret.
"""

import asyncio
from contextlib import suppress
from typing import cast

from airflow_provider_konduktor._core.conversions import pack, unpack
from airflow_provider_konduktor._core.jobs.actions import dependents, submit
from airflow_provider_konduktor._core.jobs.actions.dependents import owner_reference
from airflow_provider_konduktor._core.jobs.status.kueue import JOB_UID_LABEL
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ignore_status
from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.manifests import conventions, identity
from airflow_provider_konduktor._core.manifests.conventions import Object, pending_service, staging_secret
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import SpecError

OWNERS = "/metadata/ownerReferences"


async def replace(client: Client, old: Object, manifest: Object) -> None:
    """Replace the JobSet `old` with `manifest`, unless it has been deleted. Its pods should have stopped."""
    ref, old_uid = JobRef.of(old), old["metadata"]["uid"]
    staged = await _stage(client, old, manifest)
    current = await client.find("JobSet", ref.namespace, ref.name)
    if not (staged and current and current["metadata"]["uid"] == old_uid) or is_terminating(current):
        return
    await submit.create_pending_marker(client, staged, ref)
    await _change_owner(client, "Secret", ref.namespace, staging_secret(ref.name), old_uid, None)
    staged = await find_staged(client, ref)
    if staged and not _owners(staged) and _previous_uid(staged) == old_uid:
        await _move_dependents(client, manifest, old_uid, staged)
        await client.delete("JobSet", ref.namespace, ref.name, old_uid, "Background")
        # The new Jobs have the names of the old, and Airflow's Role cannot see when those are gone.
        await asyncio.sleep(timings.job_deletion_time)
        await resume(client, ref)


async def resume(client: Client, ref: JobRef) -> bool:
    """Take the steps that are left after the old JobSet's deletion, and return whether there were any."""
    jobset = await client.find("JobSet", ref.namespace, ref.name)
    if jobset and not is_staged(jobset):
        return False
    if (staged := await find_staged(client, ref)) is None:
        return False
    if jobset is None:
        if _owners(staged):  # Its owner was deleted, so the job was stopped.
            return False
        jobset = await _create_successor(client, ref, staged)
    if jobset and is_staged(jobset):
        await _finish(client, jobset, staged)
    return True


def is_staged(jobset: Object) -> bool:
    """Return whether the staging Secret still owns this new JobSet."""
    return any(owner["name"] == staging_secret(jobset["metadata"]["name"]) for owner in _owners(jobset))


async def find_staged(client: Client, ref: JobRef) -> Object | None:
    """Return the job's staging Secret, or None if it has none or Secrets may not be read."""
    with ignore_status(403):
        return await _read_staged(client, ref)
    return None


async def _read_staged(client: Client, ref: JobRef) -> Object | None:
    secret = await client.find("Secret", ref.namespace, staging_secret(ref.name))
    uid = secret and secret["metadata"].get("labels", {}).get(identity.JOB_UID_LABEL)
    return secret if uid and ref.uid in (None, uid) else None


async def is_between_jobsets(client: Client, ref: JobRef) -> bool | None:
    """Return whether a job that has no JobSet is about to get one, or None if Secrets may not be read."""
    with ignore_status(403):
        staged = await _read_staged(client, ref)
        return staged is not None and not _owners(staged)
    return None


async def cancel(client: Client, ref: JobRef) -> Object | None:
    """Delete the staging Secret, and so all that it owns. Return the JobSet that it would have become."""
    if (staged := await find_staged(client, ref)) is None:
        return None
    await _delete_staged(client, ref, staged)
    manifest = _manifest(staged)
    manifest["metadata"] |= {key: staged["metadata"][key] for key in ("uid", "creationTimestamp")}
    return manifest


async def _stage(client: Client, old: Object, manifest: Object) -> Object | None:
    """Create and return the staging Secret, or return the one that an earlier call created."""
    ref, own = JobRef.of(old), manifest["metadata"]
    metadata = {"name": staging_secret(ref.name), "namespace": ref.namespace, "labels": own["labels"]}
    metadata["annotations"] = {
        key: own["annotations"][key] for key in identity.ORIGIN_KEYS & {*own["annotations"]}
    }
    metadata["ownerReferences"] = [owner_reference(old)]
    data = {"jobset": pack(manifest)}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}
    found = await find_staged(client, ref)
    current = await client.find("JobSet", ref.namespace, ref.name)
    if not current or current["metadata"]["uid"] != old["metadata"]["uid"]:
        return None
    if found and _previous_uid(found) != old["metadata"]["uid"]:  # The replacement before this one left it.
        await _delete_staged(client, ref, found)
        found = None
    return found or await submit.create(client, secret)


async def _create_successor(client: Client, ref: JobRef, staged: Object) -> Object | None:
    manifest = _manifest(staged)
    await _wait_for_workload(client, ref.namespace, _previous_uid(staged))
    manifest["metadata"]["ownerReferences"] = [owner_reference(staged)]
    try:
        return await submit.create(client, manifest) or await client.find("JobSet", ref.namespace, ref.name)
    except SpecError:  # The cluster will never accept it, so the next try must start a new job.
        await _delete_staged(client, ref, staged)
        raise


async def wait_for_garbage_collection(client: Client, ref: JobRef, last_uid: str) -> None:
    """Wait until what a deleted JobSet owned is gone, for a job that may come back to the same cluster."""

    async def has_owned_objects() -> bool:
        names = (*conventions.dependents(ref.name), ("Service", ref.name))
        found = await asyncio.gather(*(client.find(kind, ref.namespace, name) for kind, name in names))
        return any(item and _owners(item) for item in found)

    with suppress(TimeoutError):
        async with asyncio.timeout(timings.workload_removal_timeout):
            while await has_owned_objects():  # noqa: ASYNC110
                await asyncio.sleep(timings.job_deletion_time)
    await _wait_for_workload(client, ref.namespace, last_uid)


async def _wait_for_workload(client: Client, namespace: str, jobset_uid: str) -> None:
    """Wait until the old JobSet's Workload is gone, since Kueue would give it to the new one of that name."""
    with suppress(TimeoutError), ignore_status(403, 404):
        async with asyncio.timeout(timings.workload_removal_timeout):
            while (await client.list("Workload", namespace, f"{JOB_UID_LABEL}={jobset_uid}"))[0]:  # noqa: ASYNC110
                await asyncio.sleep(0.2)


async def _finish(client: Client, jobset: Object, staged: Object) -> None:
    ref, staged_uid = JobRef.of(jobset), staged["metadata"]["uid"]
    await _move_dependents(client, jobset, staged_uid, jobset)
    # With an owner, the Secret can no longer bring back a JobSet that someone deletes.
    patch = {"metadata": {"uid": staged_uid, "ownerReferences": [owner_reference(jobset)]}}
    with ignore_status(404, 409, 422):
        await client.patch("Secret", ref.namespace, staging_secret(ref.name), patch)
        await _delete_marker(client, ref, staged)
        await _change_owner(client, "JobSet", ref.namespace, ref.name, staged_uid, None)
        await client.delete("Secret", ref.namespace, staging_secret(ref.name), staged_uid, "Background")


async def _move_dependents(client: Client, jobset: Object, old_owner: str, new_owner: Object) -> None:
    """Give the job's Secrets and Services a new owner, and make the Services select only `jobset`'s pods.

    A pod on a lost node stays an endpoint of both Services for as long as it exists. The JobSet controller
    keeps a headless Service that it finds, so that one is carried over too.
    """
    name, namespace = jobset["metadata"]["name"], jobset["metadata"]["namespace"]
    count = conventions.pod_templates(jobset)[0]["metadata"]["labels"][identity.REPLACEMENTS_LABEL]
    select = {
        "op": "add",
        "path": "/spec/selector/" + identity.REPLACEMENTS_LABEL.replace("/", "~1"),
        "value": count,
    }
    for kind, dependent in (*conventions.dependents(name), ("Service", name)):
        steps = [select] if kind == "Service" else []
        await _change_owner(client, kind, namespace, dependent, old_owner, new_owner, *steps)


async def _change_owner(
    client: Client, kind: str, namespace: str, name: str, old_uid: str, new: Object | None, *steps: Object
) -> None:
    """Change the owner of an object, if it exists and still has the old one."""
    test = {"op": "test", "path": f"{OWNERS}/0/uid", "value": old_uid}
    change = {"op": "replace", "path": OWNERS, "value": [owner_reference(new)] if new else []}
    with ignore_status(404, 422):
        await client.patch(kind, namespace, name, [test, change, *steps])


async def _delete_staged(client: Client, ref: JobRef, staged: Object) -> None:
    await client.delete(
        "Secret", ref.namespace, staging_secret(ref.name), staged["metadata"]["uid"], "Background"
    )
    await _delete_marker(client, ref, staged)


async def _delete_marker(client: Client, ref: JobRef, staged: Object) -> None:
    marker, owner = (
        JobRef(pending_service(ref.name), ref.namespace),
        staged["metadata"]["labels"][identity.OWNER_LABEL],
    )
    await dependents.delete_if_unowned(client, "Service", marker, owner)


def _manifest(staged: Object) -> Object:
    return cast(Object, unpack(staged["data"]["jobset"]))


def _previous_uid(staged: Object) -> str:
    predecessors = Predecessors.of(_manifest(staged))
    assert predecessors
    return predecessors.last_uid


def _owners(item: Object) -> list[Object]:
    return item["metadata"].get("ownerReferences") or []
