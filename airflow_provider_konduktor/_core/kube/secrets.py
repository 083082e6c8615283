"""Read the cluster's Secrets, and write shared ones. Always by name: to list them is to read them all."""

import asyncio
import base64
from collections.abc import Iterable, Mapping

from airflow_provider_konduktor._core.errors import rejection
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import MANAGED_BY, label_value
from airflow_provider_konduktor._core.manifests.secrets import BASENAME_LABEL, KIND_LABEL
from airflow_provider_konduktor.exceptions import ClusterError, SecretError, SpecError

# Each is a race that another writer won by making or removing the Secret.
MAX_CONFLICTS = 20


async def read_secrets(
    client: Client, namespace: str, needed: Iterable[tuple[str, str | None]], others: Iterable[str]
) -> dict[str, Object]:
    """Each of `needed` is a name, and a key that it must have. Any of `others` may be missing."""
    needed = list(needed)
    names = sorted({*(name for name, _ in needed), *others})
    answers = await asyncio.gather(*(client.find("Secret", namespace, name) for name in names))
    found = {name: secret for name, secret in zip(names, answers, strict=True) if secret}
    for name, key in needed:
        if name not in found:
            raise SecretError(f"There is no Secret {namespace}/{name}. KonduktorSecretOperator can make it.")
        if key and key not in (keys := found[name].get("data") or {}):
            raise SecretError(
                f"The Secret {namespace}/{name} has no key {key}. It has {', '.join(keys) or 'none'}."
            )
    return found


async def write_secret(
    client: Client, namespace: str, name: str, kind: str, values: Mapping[str, bytes | None]
) -> bool:
    """Set these keys, remove those that are None, and leave all others. Returns whether it was made.

    The server merges the keys in one step, so no writer can undo another's.
    """
    data = {key: None if value is None else base64.b64encode(value).decode() for key, value in values.items()}
    for _ in range(MAX_CONFLICTS):
        try:
            if secret := await client.find("Secret", namespace, name):
                _check_kind(secret, kind)
                await client.patch(
                    "Secret", namespace, name, {"metadata": {"uid": secret["metadata"]["uid"]}, "data": data}
                )
            else:
                await client.request("POST", await client.path("Secret", namespace), _new(name, kind, data))
            return secret is None
        except ApiError as error:
            replaced = error.status == 422 and "metadata.uid" in str(error)
            if error.is_invalid and not replaced:
                raise rejection(f"the Secret {name}", error) from None
            if error.retryable or not (replaced or error.status == 409 or (error.status == 404 and secret)):
                raise
    raise ClusterError(f"Something keeps making and removing the Secret {namespace}/{name}.")


def _check_kind(secret: Object, kind: str) -> None:
    name, found = secret["metadata"]["name"], secret["metadata"].get("labels", {}).get(KIND_LABEL)
    if found != kind:
        what = f"of the kind {found}, not {kind}" if found else "not one of Konduktor's"
        raise SpecError(
            f"The Secret {name} exists and is {what}, so it is left as it is. Choose another name."
        )


def _new(name: str, kind: str, data: Mapping[str, str | None]) -> Object:
    # With no owner's label, since Konduktor would put it in each of that owner's jobs.
    labels = MANAGED_BY | {"parent": "konduktor", KIND_LABEL: kind, BASENAME_LABEL: label_value(name)}
    given = {key: value for key, value in data.items() if value is not None}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "labels": labels}, "data": given}
