"""Store in the cluster of a task's own connection which other cluster its job is in.

A sensor or a command is given that connection and a name. A location is a Service with no ports, because the
Role for jobs may list Services, and not Secrets. A server in another cluster has one too.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace

from airflow_provider_konduktor._core.conversions import from_annotation
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, ignore_status
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import LOCATION_KEY, MANAGED_BY
from airflow_provider_konduktor._core.timings import timings


@dataclass(frozen=True)
class Location:
    """Says where the JobSet or the Deployment `name` is.

    Attributes:
        connection: None means the cluster that has this location.
        uid: That of the job or the Deployment, once it is known. Only an object with this UID is acted on, so
            whoever may write Services here cannot point Airflow at someone else's object in another cluster.
        owner: A hash of the launch's token, which identifies the object until `uid` is known.
        moving_since: If set, the object is being deleted or created there.
        metadata: That of the location's Service, once it has been read.
    """

    kind: str
    name: str
    connection: str | None
    namespace: str
    uid: str | None = None
    owner: str = ""
    moving_since: float = 0
    metadata: Object = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, service: Object) -> "Location | None":
        found = from_annotation(cls, service, LOCATION_KEY)
        is_valid = found and service["metadata"]["name"] == _service_name(found.kind, found.name)
        return replace(found, metadata=service["metadata"]) if found and is_valid else None

    @property
    def is_moving(self) -> bool:
        return time.time() < self.moving_since + timings.handover_timeout

    @property
    def created_at(self) -> float:
        return parse_time(self.metadata["creationTimestamp"])

    def as_annotation(self) -> dict[str, str]:
        return {
            LOCATION_KEY: json.dumps({key: value for key, value in asdict(self).items() if key != "metadata"})
        }


def _service_name(kind: str, name: str) -> str:
    # A server's name may be as long as a Service's, so no suffix can be added to it.
    return "konduktor-location-" + hashlib.sha256(f"{kind}/{name}".encode()).hexdigest()[:16]


async def write(client: Client, namespace: str, location: Location, labels: Mapping[str, str]) -> None:
    """Create the location, or change it if it exists."""
    metadata = {
        "name": _service_name(location.kind, location.name),
        "labels": MANAGED_BY | {LOCATION_KEY: "true", **labels},
        "annotations": location.as_annotation(),
    }
    service = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}}
    try:
        await client.request("POST", await client.path("Service", namespace), service)
    except ApiError as error:
        if error.status != 409:
            raise
        await update(client, namespace, location)


async def update(client: Client, namespace: str, location: Location) -> bool:
    """Change the location, and return whether it still exists."""
    patch = {"metadata": {"annotations": location.as_annotation()}}
    with ignore_status(404):
        return bool(
            await client.patch("Service", namespace, _service_name(location.kind, location.name), patch)
        )
    return False


async def read(client: Client, namespaces: Iterable[str], kind: str, name: str) -> Location | None:
    """Return the location from the first of these namespaces that has one."""
    for namespace in dict.fromkeys(namespaces):
        with ignore_status(403):
            if service := await client.find("Service", namespace, _service_name(kind, name)):
                return Location.of(service)
    return None


async def list_all(client: Client, namespace: str, selector: str = "") -> list[Location]:
    """Return the namespace's locations, the oldest first."""
    with ignore_status(403):
        services, _ = await client.list(
            "Service", namespace, ",".join(filter(None, (LOCATION_KEY, selector)))
        )
        return sorted(filter(None, map(Location.of, services)), key=lambda location: location.created_at)
    return []


async def delete(client: Client, namespace: str, kind: str, name: str) -> bool:
    return await client.delete("Service", namespace, _service_name(kind, name), None, "Background")


async def delete_if_unchanged(client: Client, location: Location) -> bool:
    namespace, name, uid, version = (
        location.metadata[key] for key in ("namespace", "name", "uid", "resourceVersion")
    )
    return await client.delete("Service", namespace, name, uid, "Background", version)
