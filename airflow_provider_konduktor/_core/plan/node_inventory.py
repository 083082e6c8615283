"""Look at the cluster's nodes and Kueue's flavors. A job is placed without them where they cannot be read."""

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory, Labels, NodeInfo
from airflow_provider_konduktor._core.timings import timings


async def read_inventory(client: Client) -> Inventory:
    return Inventory(await _nodes(client), await _flavors(client))


async def _nodes(client: Client) -> list[NodeInfo] | None:
    try:
        nodes, _ = await client.list("Node", "")
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return None
    return [NodeInfo.of(node) for node in nodes]


async def _flavors(client: Client) -> dict[str, Labels] | None:
    try:
        flavors, _ = await client.list("ResourceFlavor", "", retry_timeout=timings.flavor_retry_timeout)
    except ApiError as error:
        return {} if error.status == 404 else None
    return {each["metadata"]["name"]: each.get("spec", {}).get("nodeLabels") or {} for each in flavors}
