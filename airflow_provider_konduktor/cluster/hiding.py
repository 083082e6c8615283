"""Keep the values of a job's secrets out of what is read from its pods, whoever reads it."""

import base64
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.manifests import conventions
from airflow_provider_konduktor.manifests.conventions import FRAME, Object
from airflow_provider_konduktor.manifests.identity import HIDDEN_ANNOTATION
from airflow_provider_konduktor.manifests.secrets import ZIP_KEY
from airflow_provider_konduktor.spec.tree import dig

MASK = "***"
# As Airflow has it. Anything shorter would hide ordinary words.
SHORTEST = 5
# Of a value that has several, and so may have such lines as "[default]".
SHORTEST_LINE = 12
REMEMBERED_JOBS = 4096
MAX_UNPACKED_BYTES = 1 << 20


@dataclass(frozen=True)
class Hidden:
    """The secrets of one pod of a job. `keys` is its annotation."""

    namespace: str
    job: str
    keys: str
    pod_uid: str

    @classmethod
    def of(cls, namespace: str, job: str, pod: Object) -> "Hidden | None":
        keys = dig(pod, "metadata", "annotations", HIDDEN_ANNOTATION)
        return cls(namespace, job, keys, pod["metadata"].get("uid", "")) if keys else None


class Mask:
    """`pod_uids` are the pods for which the values have been read."""

    def __init__(self) -> None:
        self.pod_uids: set[str] = set()
        self._forms: list[str] = []

    def add(self, values: Iterable[str]) -> None:
        forms = {form for value in values for form in forms_of(value)}
        self._forms = sorted(forms.union(self._forms), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        # A frame that lost its mark would be shown.
        return FRAME.join(self._without(part, SHORTEST) for part in text.split(FRAME))

    def within(self, value: Any) -> Any:
        """For data that came from JSON. A Secret's short word, such as "train", must not rename an XCom."""
        if isinstance(value, dict):
            return {
                MASK if key in self._forms else self._without(key, SHORTEST_LINE): self.within(each)
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self.within(each) for each in value]
        return self(value) if isinstance(value, str) else value

    def _without(self, text: str, shortest: int) -> str:
        for form in self._forms:
            if form in text and len(form) >= shortest:
                text = text.replace(form, MASK)
        return text


def forms_of(value: str) -> Iterator[str]:
    """As a log is likely to have it: as it is, quoted, in base64, or a line or a field at a time."""
    if len(whole := value.strip()) < SHORTEST:
        return
    yield from (whole, json.dumps(whole)[1:-1], quote(whole, safe=""), whole.replace("'", "'\\''"))
    yield base64.b64encode(value.encode()).decode().rstrip("=")
    pieces = re.split(r"[\r\n]|\\n", whole)
    pieces += re.findall(r"""(?i)(?:secret|token|password|key)\w*["']?\s*[=:]\s*["']?([^\s"',]+)""", whole)
    yield from (each.strip() for each in pieces if len(each.strip()) >= SHORTEST_LINE)


async def mask_for(client: Client, hidden: Hidden | None) -> Mask:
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


async def _values(client: Client, hidden: Hidden, read_before: bool) -> list[str]:
    values: list[str] = []
    for name, keys in json.loads(hidden.keys).items():
        secret = await client.find("Secret", hidden.namespace, name, patience=0)
        if secret is None and name == conventions.values_secret(hidden.job) and not read_before:
            raise ClusterError(f"the Secret {name} has gone, so its values could not be hidden.")
        data = (secret or {}).get("data") or {}
        for key in data.keys() & keys:
            for content in _files(key, base64.b64decode(data[key])):
                with suppress(UnicodeDecodeError):
                    values.append(content.decode())
    return values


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
