"""Build the mask that hides the values of a job's Secrets in anything that is read from its pods."""

import base64
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.masks import Mask
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import HIDDEN_ANNOTATION
from airflow_provider_konduktor._core.manifests.secrets import ZIP_KEY
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import ClusterError

MAX_CACHED_MASKS = 4096
MAX_UNPACKED_BYTES = 1 << 20


@dataclass(frozen=True)
class PodSecrets:
    """Identifies the Secret values that one pod can see.

    Attributes:
        job: How the names of the job's own Secrets begin.
        keys: The pod's annotation, which is JSON that maps each Secret's name to the keys to mask.
    """

    namespace: str
    job: str
    keys: str
    pod_uid: str

    @classmethod
    def of(cls, namespace: str, job: str, pod: Object) -> "PodSecrets | None":
        """Return the pod's secrets, or None if it has nothing to mask."""
        keys = dig(pod, "metadata", "annotations", HIDDEN_ANNOTATION)
        return cls(namespace, job, keys, pod["metadata"].get("uid", "")) if keys else None


async def mask_for(client: Client, secrets: PodSecrets | None) -> Mask:
    """Return the mask for a pod's output. The pods of a job share one cached mask.

    Raises ClusterError if the values cannot be read, because the log must then not be shown.
    """
    if secrets is None:
        return Mask()
    key = (secrets.namespace, secrets.job, secrets.keys)
    mask = client.masks.get(key)
    # The values are read again for each new pod, because a shared Secret may have changed.
    if mask is None or secrets.pod_uid not in mask.pod_uids:
        values = await _read_values(client, secrets, read_before=mask is not None)
        if key not in client.masks and len(client.masks) >= MAX_CACHED_MASKS:
            del client.masks[next(iter(client.masks))]
        mask = client.masks.setdefault(key, Mask())
        mask.add(values)
        mask.pod_uids.add(secrets.pod_uid)
    return mask


async def _read_values(client: Client, secrets: PodSecrets, read_before: bool) -> list[str]:
    values: list[str] = []
    for name, keys in json.loads(secrets.keys).items():
        secret = await client.find("Secret", secrets.namespace, name, retry_timeout=0)
        if secret is None and name == conventions.values_secret(secrets.job) and not read_before:
            raise ClusterError(f"the Secret {name} has gone, so its values could not be hidden.")
        values += values_in(secret, keys)
    return values


def values_in(secret: Object | None, keys: Iterable[str]) -> Iterator[str]:
    """Yield the text values that a Secret holds under these keys, including the files of a zipped folder."""
    data = (secret or {}).get("data") or {}
    for key in data.keys() & set(keys):
        for content in _files(key, base64.b64decode(data[key])):
            with suppress(UnicodeDecodeError):
                yield content.decode()


def _files(key: str, data: bytes) -> Iterator[bytes]:
    """Yield the value itself, or for a zip archive its smallest files, up to MAX_UNPACKED_BYTES in total."""
    if key != ZIP_KEY:
        yield data
        return
    budget = MAX_UNPACKED_BYTES
    # An archive that cannot be unpacked here cannot be unpacked in the pod either.
    with suppress(zipfile.BadZipFile, zlib.error, RuntimeError), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in sorted(archive.infolist(), key=lambda info: info.file_size):
            budget -= entry.file_size
            if budget >= 0:
                yield archive.read(entry)
