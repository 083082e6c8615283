"""Take over an object that someone else created, by editing its managedFields.

A server-side apply removes only the fields that its own manager wrote. To replace a foreign object with our
spec, we first have to become the manager of all its fields.
"""

from airflow_provider_konduktor._core.kube.client import FIELD_MANAGER, Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import PREFIX
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.serving.conflicts import retry_on_conflict
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.spec.tree import dig

# Merging this drops two fields from those that we take. Other controllers rely on them, and no spec has them.
UNMANAGED_FIELDS = {"f:metadata": {"f:ownerReferences": None, "f:finalizers": None}}


def dag_of(deployment: Object) -> str | None:
    """Return the id of the DAG that owns the Deployment, or None if this provider did not create it."""
    dag: str | None = dig(deployment, "metadata", "annotations", PREFIX + "dag-id")
    return dag if RolloutHistory.of(deployment) else None


def managers_of(live: Object) -> list[Object]:
    """Return the object's managedFields entries, except those for its status and scale subresources."""
    return [entry for entry in live["metadata"].get("managedFields", ()) if not entry.get("subresource")]


async def take_fields(client: Client, kind: str, live: Object) -> Object:
    """Become the only manager of the object's fields, and return the updated object."""
    if not (managers := managers_of(live)):
        return live
    fields = merged({}, *(entry["fieldsV1"] for entry in managers), UNMANAGED_FIELDS)
    fields = {key: value for key, value in fields.items() if value}
    ours = managers[0] | {"manager": FIELD_MANAGER, "operation": "Apply", "fieldsV1": fields}
    return await _set_managers(client, kind, live, [ours])


@retry_on_conflict
async def restore_managers(client: Client, deployment: Object, managers: list[Object]) -> None:
    """Undo `take_fields` after a failed takeover, so that the owner's next apply meets no conflict."""
    if not managers:
        return
    metadata = deployment["metadata"]
    live = await client.find("Deployment", metadata["namespace"], metadata["name"])
    if live and not dag_of(live):
        await _set_managers(client, "Deployment", live, managers)


async def _set_managers(client: Client, kind: str, live: Object, managers: list[Object]) -> Object:
    metadata = live["metadata"]
    entries = managers + [entry for entry in metadata.get("managedFields", ()) if entry.get("subresource")]
    patch = {"metadata": {"resourceVersion": metadata["resourceVersion"], "managedFields": entries}}
    return await client.patch(kind, metadata["namespace"], metadata["name"], patch)
