"""Objects that someone else wrote, and who manages their fields."""

from airflow_provider_konduktor._core.kube.client import FIELD_MANAGER, Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import PREFIX
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.spec.tree import dig

# Other controllers rely on these, and no spec speaks of them.
NOT_OURS_TO_REMOVE = {"f:metadata": {"f:ownerReferences": None, "f:finalizers": None}}


def dag_of(deployment: Object) -> str | None:
    """None if this provider did not make it."""
    dag: str | None = dig(deployment, "metadata", "annotations", PREFIX + "dag-id")
    return dag if RolloutHistory.of(deployment) else None


def managers_of(live: Object) -> list[Object]:
    """But for those of its status and its scale."""
    return [each for each in live["metadata"].get("managedFields", ()) if not each.get("subresource")]


async def take_fields(client: Client, kind: str, live: Object) -> Object:
    """Become the manager of all that was written to it, so that an apply removes what our spec lacks."""
    if not (written := managers_of(live)):
        return live
    fields = merged({}, *(each["fieldsV1"] for each in written), NOT_OURS_TO_REMOVE)
    fields = {key: each for key, each in fields.items() if each}
    ours = written[0] | {"manager": FIELD_MANAGER, "operation": "Apply", "fieldsV1": fields}
    return await _set_managers(client, kind, live, [ours])


async def give_fields_back(client: Client, deployment: Object, managers: list[Object]) -> None:
    """Else its owners' next server-side apply would conflict with ours."""
    if not managers:
        return
    about = deployment["metadata"]
    live = await client.find("Deployment", about["namespace"], about["name"])
    if live and not dag_of(live):
        await _set_managers(client, "Deployment", live, managers)


async def _set_managers(client: Client, kind: str, live: Object, managers: list[Object]) -> Object:
    about = live["metadata"]
    entries = [*managers, *(each for each in about.get("managedFields", ()) if each.get("subresource"))]
    patch = {"metadata": {"resourceVersion": about["resourceVersion"], "managedFields": entries}}
    return await client.patch(kind, about["namespace"], about["name"], patch)
