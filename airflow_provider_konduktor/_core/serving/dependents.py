"""Manage a server's objects other than its Deployment, which owns each of them from its creation."""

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
from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import SERVER_LABEL
from airflow_provider_konduktor._core.plan.server import rollout_prefix
from airflow_provider_konduktor._core.serving.history import ObjectKey, Version, secret_names
from airflow_provider_konduktor._core.serving.takeover import take_fields
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError

ROLLBACK_KEY = "packet.json.z"
# No object has this resourceVersion, so an apply with it can only create.
CREATE_ONLY_VERSION = "1"
TAKE_OVER_HINT = "It is left as it is. Choose another name, or pass take_over=True once."
CONTROLLERS = {"HTTPRoute": "the Gateway API's CRDs, and a gateway", "ScaledObject": "KEDA"}
ByKey = dict[ObjectKey, Object]


@dataclass(frozen=True)
class RollbackData:
    """Holds what any run needs to promote or roll back a version without its task file.

    It is stored in a Secret, under these field names.

    Attributes:
        stems: Maps a digest of the content of the version's Secrets to the prefix of their names.
        others: The version's objects other than its Deployment and Secrets.
        before: The Deployment as it was while the last good version served.
        count: The number of replicas, or None if an autoscaler sets it.
        placements: Maps a digest of the pod without its node affinity to that affinity.
        managers: The managedFields of a Deployment that is being taken over.
        after_watch: The values to restore of the Deployment's fields that are raised during the rollout.
        release: The objects other than Secrets that roll this version out again, with the Deployment last.
            A canary has those of the stable server. Any other version gets them when it is replaced.
    """

    stems: dict[str, str]
    others: list[Object]
    before: Object | None
    count: int | None
    placements: dict[str, Object | None] = field(default_factory=dict)
    managers: list[Object] = field(default_factory=list)
    after_watch: dict[str, int] = field(default_factory=dict)
    release: list[Object] = field(default_factory=list)

    @property
    def data(self) -> dict[str, str]:
        """Return the `data` of the Secret that stores it."""
        return {ROLLBACK_KEY: base64.b64encode(zlib.compress(json.dumps(asdict(self)).encode())).decode()}


def rollback_secret_name(name: str, rollout: str) -> str:
    return f"{rollout_prefix(name, rollout)}-rollout"


def secrets_with_stem(stem: str) -> list[str]:
    """Return the name of every Secret that the pods of a version may use."""
    return secret_names(conventions.dependents(stem))


def possible_secrets(name: str, rollout: str) -> list[str]:
    """Return the name of every Secret that a rollout may have created."""
    return [*secrets_with_stem(rollout_prefix(name, rollout)), rollback_secret_name(name, rollout)]


async def read_rollback_data(
    client: Client, deployment: Object, version: Version | None
) -> RollbackData | None:
    """Return the version's rollback data, or None if it never had any or its Secret has been deleted."""
    if not (version and version.id):
        return None
    name = rollback_secret_name(deployment["metadata"]["name"], version.id)
    secret = await client.find("Secret", deployment["metadata"]["namespace"], name)
    if (packed := dig(secret, "data", ROLLBACK_KEY)) is None:
        return None
    return RollbackData(**known_keys(RollbackData, json.loads(zlib.decompress(base64.b64decode(packed)))))


def object_key(item: Object) -> ObjectKey:
    return item["kind"], item["metadata"]["name"]


def without_secrets(keys: Iterable[ObjectKey]) -> set[ObjectKey]:
    return {(kind, name) for kind, name in keys if kind != "Secret"}


def is_ours(item: Object, deployment: Object) -> bool:
    """Return whether the object is labelled as part of this Deployment's server."""
    return bool(dig(item, "metadata", "labels", SERVER_LABEL) == deployment["metadata"]["name"])


def owned_by(item: Object, deployment: Object) -> Object:
    """Return a copy of the object with an ownerReference to the Deployment."""
    owner = {"apiVersion": "apps/v1", "kind": "Deployment"}
    owner |= {key: deployment["metadata"][key] for key in ("name", "uid")}
    return item | {"metadata": item["metadata"] | {"ownerReferences": [owner]}}


async def apply(client: Client, item: Object, dry_run: bool = False) -> Object:
    """Apply the object server-side, and raise SpecError if the cluster rejects its content."""
    try:
        return await client.apply(item, dry_run)
    except ApiError as error:
        if error.status == 404 and (controller := CONTROLLERS.get(item["kind"])):
            raise SpecError(f"The cluster has no {item['kind']} API. Install {controller}.") from None
        # An admission webhook chooses its own status code, so its denial is recognized by the text.
        if error.is_invalid or "denied the request" in str(error):
            raise rejection(f"the {' '.join(object_key(item))}", error) from None
        raise


async def apply_over(client: Client, item: Object, live: Object | None, dry_run: bool = False) -> Object:
    """Apply the object only if it is unchanged since `live` was read, or is absent if `live` is None.

    Otherwise the API server answers 409.
    """
    metadata = live["metadata"] if live else {"resourceVersion": CREATE_ONLY_VERSION}
    preconditions = {key: metadata[key] for key in ("resourceVersion", "uid") if key in metadata}
    return await apply(client, item | {"metadata": item["metadata"] | preconditions}, dry_run)


async def find_existing(client: Client, namespace: str, keys: Iterable[ObjectKey]) -> ByKey:
    """Return those of the objects that exist. Secrets are skipped."""
    found = {key: await client.find(key[0], namespace, key[1]) for key in sorted(without_secrets(keys))}
    return {key: item for key, item in found.items() if item}


def describe_terminating(item: Object) -> str:
    finalizers = item["metadata"].get("finalizers")
    held = f", and is held by the finalizer {finalizers[0]}" if finalizers else ""
    return f"The {' '.join(object_key(item))} is being deleted{held}."


def check_names_are_free(deployment: Object, desired: list[Object], existing: ByKey, take_over: bool) -> None:
    """Raise SpecError if the name of a desired object is someone else's, or is still being deleted."""
    for kind, name in map(object_key, desired):
        live = existing.get((kind, name))
        if live and not (take_over or is_ours(live, deployment)):
            raise SpecError(f"A {kind} named {name} exists, and is not this server's. {TAKE_OVER_HINT}")
        if live and is_terminating(live):
            raise SpecError(f"{describe_terminating(live)} Deploy again once it has gone.")


async def converge(
    client: Client, deployment: Object, desired: list[Object], existing: ByKey, take_over: bool = False
) -> None:
    """Delete the server's `existing` objects that are not desired, and apply the `desired` ones."""
    check_names_are_free(deployment, desired, existing, take_over)
    for (kind, name), item in existing.items():
        if is_ours(item, deployment) and (kind, name) not in map(object_key, desired):
            metadata = item["metadata"]
            await client.delete(kind, metadata["namespace"], name, metadata["uid"], "Background")
    for item in desired:
        live = existing.get(object_key(item))
        if live and not is_ours(live, deployment):
            live = await take_fields(client, item["kind"], live)
        await apply_over(client, owned_by(item, deployment), live)


async def delete_secrets(client: Client, namespace: str, names: Iterable[str]) -> None:
    """Delete Secrets by name alone, which is safe because each name holds a rollout's random id."""
    await asyncio.gather(*(client.delete("Secret", namespace, name, None, "Background") for name in names))
