"""Keep the fingerprints of jobs' secrets, so that a stored log can be masked after its JobSet has gone.

A job's Secrets go with it, and its log stays in the store. So each launch adds fingerprints, and never the
values, to numbered Secrets that the namespace's jobs share. A value that is there already adds nothing.
"""

import base64
import hashlib
import json
from collections.abc import Iterable

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.log_masking import values_in
from airflow_provider_konduktor._core.kube.masks import STORED_MIDDLE, Fingerprint, forms_of
from airflow_provider_konduktor._core.kube.secrets import write_secret
from airflow_provider_konduktor._core.manifests.conventions import Object, pod_templates
from airflow_provider_konduktor._core.manifests.identity import HIDDEN_ANNOTATION
from airflow_provider_konduktor._core.manifests.remote_access import SSH_KEYS
from airflow_provider_konduktor._core.spec.tree import dig

KIND = "log-masks"
FINGERPRINTS_PER_KEY = 1000
# A Secret counts as full at half of its size limit, in base64, because other launches may be adding to it.
FULL_CHARACTERS = 700_000


def secret_name(number: int) -> str:
    return f"konduktor-{KIND}-{number}"


async def store_fingerprints(client: Client, namespace: str, objects: list[Object]) -> None:
    """Store the fingerprints of the secrets of a job that is about to be created, as `objects`."""
    if not (annotation := dig(pod_templates(objects[-1])[0], "metadata", "annotations", HIDDEN_ANNOTATION)):
        return
    own = {item["metadata"]["name"]: item for item in objects if item["kind"] == "Secret"}
    values: list[str] = []
    for name, keys in json.loads(annotation).items():
        if name in own:  # A job's SSH keys are new each time, and are useless once the job is deleted.
            values += values_in(own[name], [key for key in keys if key.removesuffix(".pub") not in SSH_KEYS])
        else:
            values += values_in(await client.find("Secret", namespace, name), keys)
    stored = await _read_stored(client, namespace) or [{}]
    number, size = len(stored) - 1, sum(map(len, stored[-1].values()))
    for key, entry in _entries(values).items():
        if not any(key in data for data in stored):
            if size > FULL_CHARACTERS:
                number, size = number + 1, 0
            await write_secret(client, namespace, secret_name(number), KIND, {key: entry})
            size += len(entry) * 4 // 3


async def read_fingerprints(client: Client, namespace: str) -> list[Fingerprint]:
    """Return every fingerprint that is stored in the namespace."""
    entries = (entry for data in await _read_stored(client, namespace) for entry in data.values())
    return [Fingerprint(*row) for entry in entries for row in json.loads(base64.b64decode(entry))]


def _entries(values: Iterable[str]) -> dict[str, bytes]:
    """Return the Secret entries for these values. An entry's key is a hash of its content."""
    entries = {}
    for value in values:
        fingerprints = sorted(Fingerprint.of(form, STORED_MIDDLE) for form in forms_of(value))
        for start in range(0, len(fingerprints), FINGERPRINTS_PER_KEY):
            entry = json.dumps(fingerprints[start : start + FINGERPRINTS_PER_KEY]).encode()
            entries[hashlib.sha256(entry).hexdigest()[:32]] = entry
    return entries


async def _read_stored(client: Client, namespace: str) -> list[dict[str, str]]:
    """Return the data of each numbered Secret, up to the first number that is missing."""
    stored: list[dict[str, str]] = []
    while secret := await client.find("Secret", namespace, secret_name(len(stored))):
        stored.append(secret.get("data") or {})
    return stored
