"""Keep the values of a job's secrets out of what is read from its pods, whoever reads it."""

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

REMEMBERED_JOBS = 4096
MAX_UNPACKED_BYTES = 1 << 20


@dataclass(frozen=True)
class PodSecrets:
    """The secrets of one pod of a job. `keys` is its annotation."""

    namespace: str
    job: str
    keys: str
    pod_uid: str

    @classmethod
    def of(cls, namespace: str, job: str, pod: Object) -> "PodSecrets | None":
        keys = dig(pod, "metadata", "annotations", HIDDEN_ANNOTATION)
        return cls(namespace, job, keys, pod["metadata"].get("uid", "")) if keys else None


async def mask_for(client: Client, hidden: PodSecrets | None) -> Mask:
    """Raises ClusterError where the values cannot be had, since the log must then not be shown."""
    if hidden is None:
        return Mask()
    job = (hidden.namespace, hidden.job, hidden.keys)
    # A shared Secret may have changed since the last pod started.
    if job not in client.memory or hidden.pod_uid not in client.memory[job].pod_uids:
        values = await _values(client, hidden, job in client.memory)
        if job not in client.memory and len(client.memory) >= REMEMBERED_JOBS:
            del client.memory[next(iter(client.memory))]
        client.memory.setdefault(job, Mask()).add(values)
        client.memory[job].pod_uids.add(hidden.pod_uid)
    remembered: Mask = client.memory[job]
    return remembered


async def _values(client: Client, hidden: PodSecrets, read_before: bool) -> list[str]:
    values: list[str] = []
    for name, keys in json.loads(hidden.keys).items():
        secret = await client.find("Secret", hidden.namespace, name, retry_timeout=0)
        if secret is None and name == conventions.values_secret(hidden.job) and not read_before:
            raise ClusterError(f"the Secret {name} has gone, so its values could not be hidden.")
        values += values_in(secret, keys)
    return values


def values_in(secret: Object | None, keys: Iterable[str]) -> Iterator[str]:
    """Yield the texts that a Secret holds under these keys, with those in a packed folder."""
    data = (secret or {}).get("data") or {}
    for key in data.keys() & set(keys):
        for content in _files(key, base64.b64decode(data[key])):
            with suppress(UnicodeDecodeError):
                yield content.decode()


def _files(key: str, data: bytes) -> Iterator[bytes]:
    if key != ZIP_KEY:
        yield data
        return
    left = MAX_UNPACKED_BYTES
    # What cannot be unpacked here does not reach the job either.
    with suppress(zipfile.BadZipFile, zlib.error, RuntimeError), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in sorted(archive.infolist(), key=lambda each: each.file_size):
            if (left := left - entry.file_size) >= 0:
                yield archive.read(entry)
