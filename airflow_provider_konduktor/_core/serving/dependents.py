"""A server's Secrets, Service and autoscaler. The Deployment owns each from its birth."""

import asyncio
import base64
import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.errors import rejection
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import SERVER_LABEL
from airflow_provider_konduktor._core.plan.server import stem_of
from airflow_provider_konduktor._core.serving.history import Address, Version
from airflow_provider_konduktor._core.serving.takeover import take_fields
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError

ROLLBACK_KEY = "packet.json.z"
# No object has it, so an apply under it can only create.
NO_VERSION = "1"
TAKE_OVER = "It is left as it is. Choose another name, or pass take_over=True once."


@dataclass(frozen=True)
class RollbackData:
    """What it takes to finish or undo a rollout with no task file at hand. It is kept in a Secret.

    Attributes:
        stems: For a digest of some Secrets' content, how the names begin of those that have it.
        others: The Services and the autoscaler.
        before: The Deployment as it was while the last good version served.
        count: That of the replicas, unless it is an autoscaler's.
        placements: For a digest of the pod without its choice of nodes, the affinity that was chosen.
        managers: Those of the fields of a Deployment that is taken over.
    """

    stems: dict[str, str]
    others: list[Object]
    before: Object | None
    count: int | None
    placements: dict[str, Object | None] = field(default_factory=dict)
    managers: list[Object] = field(default_factory=list)

    @property
    def data(self) -> dict[str, str]:
        return {ROLLBACK_KEY: base64.b64encode(zlib.compress(json.dumps(asdict(self)).encode())).decode()}


def rollback_secret_name(name: str, rollout: str) -> str:
    return f"{stem_of(name, rollout)}-rollout"


def possible_secrets(name: str, rollout: str) -> list[str]:
    return [*secrets_of(stem_of(name, rollout)), rollback_secret_name(name, rollout)]


def secrets_of(stem: str) -> list[str]:
    return [each for kind, each in conventions.dependents(stem) if kind == "Secret"]


async def read_rollback_data(
    client: Client, deployment: Object, version: Version | None
) -> RollbackData | None:
    about = deployment["metadata"]
    if not (version and version.id):
        return None
    secret = await client.find("Secret", about["namespace"], rollback_secret_name(about["name"], version.id))
    if (packed := dig(secret, "data", ROLLBACK_KEY)) is None:
        return None
    return RollbackData(**known_keys(RollbackData, json.loads(zlib.decompress(base64.b64decode(packed)))))


def address_of(item: Object) -> Address:
    return item["kind"], item["metadata"]["name"]


def is_ours(item: Object, deployment: Object) -> bool:
    return bool(dig(item, "metadata", "labels", SERVER_LABEL) == deployment["metadata"]["name"])


def owned(item: Object, deployment: Object) -> Object:
    owner = {"apiVersion": "apps/v1", "kind": "Deployment"}
    owner |= {key: deployment["metadata"][key] for key in ("name", "uid")}
    return item | {"metadata": item["metadata"] | {"ownerReferences": [owner]}}


async def apply(client: Client, item: Object, dry_run: bool = False) -> Object:
    try:
        return await client.apply(item, dry_run)
    except ApiError as error:
        # A webhook chooses its own status.
        if error.is_invalid or "denied the request" in str(error):
            raise rejection(f"the {' '.join(address_of(item))}", error) from None
        raise


async def apply_over(client: Client, item: Object, live: Object | None, dry_run: bool = False) -> Object:
    """Only if the object is still as `live` has it. Else the server answers 409."""
    about = live["metadata"] if live else {"resourceVersion": NO_VERSION}
    conditions = {key: about[key] for key in ("resourceVersion", "uid") if key in about}
    return await apply(client, item | {"metadata": item["metadata"] | conditions}, dry_run)


async def find_all(client: Client, namespace: str, addresses: Iterable[Address]) -> dict[Address, Object]:
    """Those that exist, but for Secrets."""
    sought = sorted(each for each in set(addresses) if each[0] != "Secret")
    return {each: item for each in sought if (item := await client.find(each[0], namespace, each[1]))}


def describe_terminating(item: Object) -> str:
    held = "".join(
        f", and is held by the finalizer {each}" for each in item["metadata"].get("finalizers", ())[:1]
    )
    return f"The {' '.join(address_of(item))} is being deleted{held}."


def check_free(
    deployment: Object, wanted: list[Object], found: dict[Address, Object], take_over: bool
) -> None:
    for kind, name in filter(found.__contains__, map(address_of, wanted)):
        live = found[kind, name]
        if not (take_over or is_ours(live, deployment)):
            raise SpecError(f"A {kind} named {name} exists, and is not this server's. {TAKE_OVER}")
        if "deletionTimestamp" in live["metadata"]:
            raise SpecError(f"{describe_terminating(live)} Deploy again once it has gone.")


async def converge(
    client: Client,
    deployment: Object,
    wanted: list[Object],
    found: dict[Address, Object],
    take_over: bool = False,
) -> None:
    """Remove those of `found` that are ours and not wanted, and apply the wanted."""
    check_free(deployment, wanted, found, take_over)
    for (kind, name), live in found.items():
        if is_ours(live, deployment) and (kind, name) not in map(address_of, wanted):
            await client.delete(
                kind, live["metadata"]["namespace"], name, live["metadata"]["uid"], "Background"
            )
    for item in wanted:
        if (there := found.get(address_of(item))) and not is_ours(there, deployment):
            there = await take_fields(client, item["kind"], there)
        await apply_over(client, owned(item, deployment), there)


async def delete_secrets(client: Client, namespace: str, names: Iterable[str]) -> None:
    """Each name holds a rollout's random id, so it is no one else's."""
    await asyncio.gather(*(client.delete("Secret", namespace, name, None, "Background") for name in names))
