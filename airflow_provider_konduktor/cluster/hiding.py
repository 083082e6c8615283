"""Keep the values of a job's secrets out of what is read from its pods, whoever reads it."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.manifests import conventions
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.manifests.identity import HIDDEN_ANNOTATION

MASK = "***"
# As Airflow has it. Anything shorter would hide ordinary words.
SHORTEST = 5
# Of a value that has several, and so may have such lines as "[default]".
SHORTEST_LINE = 12
REMEMBERED_JOBS = 4096


@dataclass(frozen=True)
class Hidden:
    """The secrets of one attempt of a job. `keys` is its pods' annotation."""

    namespace: str
    job: str
    attempt: int
    keys: str

    @classmethod
    def of(cls, namespace: str, job: str, attempt: int, pod: Object) -> "Hidden | None":
        keys = pod.get("metadata", {}).get("annotations", {}).get(HIDDEN_ANNOTATION)
        return cls(namespace, job, attempt, keys) if keys else None


class Mask:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self._forms = sorted({form for value in values for form in forms_of(value)}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for form in self._forms:
            if form in text:
                text = text.replace(form, MASK)
        return text

    def within(self, value: Any) -> Any:
        """For data that came from JSON."""
        if isinstance(value, dict):
            return {self(key): self.within(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.within(each) for each in value]
        return self(value) if isinstance(value, str) else value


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
    if hidden not in client.memory:
        mask = Mask(await _values(client, hidden))
        if len(client.memory) >= REMEMBERED_JOBS:
            del client.memory[next(iter(client.memory))]
        client.memory[hidden] = mask
    remembered: Mask = client.memory[hidden]
    return remembered


async def _values(client: Client, hidden: Hidden) -> list[str]:
    values = []
    for name, keys in json.loads(hidden.keys).items():
        secret = await client.find("Secret", hidden.namespace, name, patience=0)
        if secret is None and name == conventions.values_secret(hidden.job):
            raise ClusterError(f"the Secret {name} has gone, so its values could not be hidden.")
        data = (secret or {}).get("data") or {}
        for key in data.keys() & keys:
            with suppress(UnicodeDecodeError):
                values.append(base64.b64decode(data[key]).decode())
    return values
