"""The taint of a faulty node, and the annotation that says whose it is and what it was for."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime

from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import HEALTH_ANNOTATION
from airflow_provider_konduktor._core.spec.accelerators import NVIDIA
from airflow_provider_konduktor._core.spec.tree import dig

TAINT = {"key": "trainy.konduktor.ai/faulty", "value": "true", "effect": "NoSchedule"}


@dataclass(frozen=True)
class TaintRecord:
    """It outlasts the taint, or the same lines would taint a mended node again.

    Attributes:
        line: The digest of the last kernel line that has been acted on.
        cause: The faults, for a person.
        tainted_at: Our taint's `timeAdded`, which tells it from anyone else's.
        gpus: How many the node had, all of which its test must get.
    """

    line: str = ""
    cause: str = ""
    tainted_at: str = ""
    gpus: int = 0

    @classmethod
    def of(cls, node: Object) -> "TaintRecord":
        try:
            return cls(**known_keys(cls, json.loads(node["metadata"]["annotations"][HEALTH_ANNOTATION])))
        except (LookupError, ValueError, TypeError):
            return cls()


def faulty_taint(node: Object) -> Object | None:
    return next((each for each in _taints(node) if _is_faulty(each)), None)


def has_our_taint(node: Object) -> bool:
    taint = faulty_taint(node)
    return taint is not None and taint.get("timeAdded") == TaintRecord.of(node).tainted_at


def gpus_of(node: Object) -> int:
    """With those that have failed, which its capacity still counts."""
    count = dig(node, "status", "capacity", NVIDIA) or "0"
    return max(
        int(count) if count.isdecimal() else 0, TaintRecord.of(node).gpus if has_our_taint(node) else 0
    )


async def taint(client: Client, node: Object, line: str, cause: str, add: bool) -> Object:
    """The node as it now is, or {} if it has gone. Without `add`, only one that has our taint changes."""

    def tainted(now: Object) -> Object | None:
        if not has_our_taint(now) and (faulty_taint(now) or not add):
            return None
        ours = faulty_taint(now) or TAINT | {"timeAdded": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
        return _patch([*_others(now), ours], TaintRecord(line, cause, ours["timeAdded"], gpus_of(now)))

    return await _change(client, node, tainted)


async def lift(client: Client, node: Object, line: str | None = None) -> bool:
    """Whether the taint is gone. It stays if another run has noted a fault since `node` was read.

    With an earlier `line`, the faults after that count as new again.
    """
    record = TaintRecord.of(node)

    def lifted(now: Object) -> Object | None:
        if not (has_our_taint(now) and TaintRecord.of(now) == record):
            return None
        return _patch(
            _others(now), replace(record, tainted_at="", line=record.line if line is None else line)
        )

    return faulty_taint(await _change(client, node, lifted)) is None


async def _change(client: Client, node: Object, patch_for: Callable[[Object], Object | None]) -> Object:
    """A patch replaces all the taints, so it holds only for the version that it was made from."""
    name, uid = node["metadata"]["name"], node["metadata"]["uid"]
    while (now := await client.find("Node", "", name)) and now["metadata"]["uid"] == uid:
        if (patch := patch_for(now)) is None:
            return now
        patch["metadata"]["resourceVersion"] = now["metadata"]["resourceVersion"]
        try:
            return await client.patch("Node", "", name, patch)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
    return {}


def _patch(taints: list[Object], record: TaintRecord) -> Object:
    annotations = {HEALTH_ANNOTATION: json.dumps(asdict(record))}
    return {"metadata": {"annotations": annotations}, "spec": {"taints": taints}}


def _taints(node: Object) -> list[Object]:
    return dig(node, "spec", "taints") or []


def _others(node: Object) -> list[Object]:
    return [each for each in _taints(node) if not _is_faulty(each)]


def _is_faulty(each: Object) -> bool:
    return bool((each["key"], each["effect"]) == (TAINT["key"], TAINT["effect"]))
