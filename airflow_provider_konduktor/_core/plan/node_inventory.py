"""List the cluster's nodes and Kueue's ResourceFlavors, for deciding where a job can run."""

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, ignore_status
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory, Labels, NodeInfo
from airflow_provider_konduktor._core.timings import timings


async def read_inventory(client: Client) -> Inventory:
    """Return the nodes and the flavors. A part that cannot be read is None, and placement does without it."""
    return Inventory(await read_nodes(client), await _flavors(client))


async def read_nodes(client: Client) -> list[NodeInfo] | None:
    with ignore_status(403, 404):
        items, _ = await client.list("Node", "")
        return [NodeInfo.of(item) for item in items]
    return None


async def _flavors(client: Client) -> dict[str, Labels] | None:
    try:
        flavors, _ = await client.list("ResourceFlavor", "", retry_timeout=timings.flavor_retry_timeout)
    except ApiError as error:
        return {} if error.status == 404 else None
    return {item["metadata"]["name"]: item.get("spec", {}).get("nodeLabels") or {} for item in flavors}
