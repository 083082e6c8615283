"""Read Secrets, and write shared ones.

Secrets are always fetched by name, because permission to list them is permission to read them all.
"""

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

# A conflict is a race that another writer won by creating or deleting the Secret.
MAX_CONFLICTS = 20


async def read_secrets(
    client: Client, namespace: str, required: Iterable[tuple[str, str | None]], optional: Iterable[str]
) -> dict[str, Object]:
    """Return the Secrets that exist, by name. Raise SecretError if a required Secret or key is missing.

    Each item of `required` is a Secret's name and a key that it must have, or None if any keys will do.
    """
    required = list(required)
    names = sorted({*(name for name, _ in required), *optional})
    results = await asyncio.gather(*(client.find("Secret", namespace, name) for name in names))
    found = {name: secret for name, secret in zip(names, results, strict=True) if secret}
    for name, key in required:
        if name not in found:
            raise SecretError(f"There is no Secret {namespace}/{name}. KonduktorSecretOperator can make it.")
        keys = found[name].get("data") or {}
        if key and key not in keys:
            listed = ", ".join(keys) or "none"
            raise SecretError(f"The Secret {namespace}/{name} has no key {key}. It has {listed}.")
    return found


async def write_secret(
    client: Client, namespace: str, name: str, kind: str, values: Mapping[str, bytes | None]
) -> bool:
    """Set these keys of a Secret, and return whether the Secret had to be created.

    A value of None removes its key, and other keys are left alone. The server merges the keys atomically, so
    one writer cannot undo another's change.
    """
    data = {key: None if value is None else base64.b64encode(value).decode() for key, value in values.items()}
    for _ in range(MAX_CONFLICTS):
        try:
            if secret := await client.find("Secret", namespace, name):
                _check_kind(secret, kind)
                patch = {"metadata": {"uid": secret["metadata"]["uid"]}, "data": data}
                await client.patch("Secret", namespace, name, patch)
            else:
                path = await client.path("Secret", namespace)
                await client.request("POST", path, _new_secret(name, kind, data))
            return secret is None
        except ApiError as error:
            replaced = error.status == 422 and "metadata.uid" in str(error)
            if error.is_invalid and not replaced:
                raise rejection(f"the Secret {name}", error) from None
            lost_race = replaced or error.status == 409 or (error.status == 404 and secret)
            if error.retryable or not lost_race:
                raise
    raise ClusterError(f"Something keeps making and removing the Secret {namespace}/{name}.")


def _check_kind(secret: Object, kind: str) -> None:
    found = secret["metadata"].get("labels", {}).get(KIND_LABEL)
    if found != kind:
        problem = f"of the kind {found}, not {kind}" if found else "not one of Konduktor's"
        subject = f"The Secret {secret['metadata']['name']}"
        raise SpecError(f"{subject} exists and is {problem}, so it is left as it is. Choose another name.")


def _new_secret(name: str, kind: str, data: Mapping[str, str | None]) -> Object:
    # The Secret gets no owner label, because Konduktor would then mount it in every job of that owner.
    labels = MANAGED_BY | {"parent": "konduktor", KIND_LABEL: kind, BASENAME_LABEL: label_value(name)}
    given = {key: value for key, value in data.items() if value is not None}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "labels": labels}, "data": given}
