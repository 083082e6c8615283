"""Add and remove the taint of a faulty node, with an annotation that records who added it and why."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import filterfalse

from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ignore_status
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import HEALTH_ANNOTATION
from airflow_provider_konduktor._core.spec.accelerators import NVIDIA
from airflow_provider_konduktor._core.spec.tree import dig

TAINT = {"key": "trainy.konduktor.ai/faulty", "value": "true", "effect": "NoSchedule"}


@dataclass(frozen=True)
class TaintRecord:
    """The annotation that records why a node was tainted.

    It stays after the taint is removed. Otherwise the same kernel lines would taint a repaired node again.

    Attributes:
        line: The digest of the last kernel line that has been acted on.
        cause: The faults, described for a person.
        tainted_at: The `timeAdded` of our taint, which distinguishes it from a taint that someone else added.
        gpus: How many GPUs the node had. Its test must get all of them.
    """

    line: str = ""
    cause: str = ""
    tainted_at: str = ""
    gpus: int = 0

    @classmethod
    def of(cls, node: Object) -> "TaintRecord":
        """Return the node's record, or an empty one if the annotation is missing or malformed."""
        try:
            return cls(**known_keys(cls, json.loads(node["metadata"]["annotations"][HEALTH_ANNOTATION])))
        except (LookupError, ValueError, TypeError):
            return cls()


def faulty_taint(node: Object) -> Object | None:
    """Return the node's faulty taint, whoever added it, or None."""
    return next(filter(_is_faulty, _taints(node)), None)


def has_our_taint(node: Object) -> bool:
    taint = faulty_taint(node)
    return taint is not None and taint.get("timeAdded") == TaintRecord.of(node).tainted_at


def gpus_of(node: Object) -> int:
    """Return how many GPUs the node should have. Its capacity still counts the ones that have failed."""
    capacity = dig(node, "status", "capacity", NVIDIA) or "0"
    recorded = TaintRecord.of(node).gpus if has_our_taint(node) else 0
    return max(int(capacity) if capacity.isdecimal() else 0, recorded)


async def taint(client: Client, node: Object, line: str, cause: str, add: bool) -> Object:
    """Record a fault on a node, and return the updated node, or {} if the node no longer exists.

    Without `add`, only a node that already has our taint is changed.
    """

    def make_patch(live: Object) -> Object | None:
        if not has_our_taint(live) and (faulty_taint(live) or not add):
            return None
        ours = faulty_taint(live) or TAINT | {"timeAdded": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
        return _taint_patch(live, [ours], TaintRecord(line, cause, ours["timeAdded"], gpus_of(live)))

    return await _update(client, node, make_patch)


async def lift(client: Client, node: Object, line: str | None = None) -> bool:
    """Remove our taint, and return whether the node is free of the faulty taint afterwards.

    The taint stays if another run has recorded a fault since `node` was read. Passing an earlier `line` makes
    the faults after that line count as new again.
    """
    record = TaintRecord.of(node)

    def make_patch(live: Object) -> Object | None:
        if not (has_our_taint(live) and TaintRecord.of(live) == record):
            return None
        last_line = record.line if line is None else line
        return _taint_patch(live, [], replace(record, tainted_at="", line=last_line))

    return faulty_taint(await _update(client, node, make_patch)) is None


async def _update(client: Client, node: Object, make_patch: Callable[[Object], Object | None]) -> Object:
    """Patch the node, retrying on conflict, and return it, or {} if it no longer exists."""
    name, uid = node["metadata"]["name"], node["metadata"]["uid"]
    while (live := await client.find("Node", "", name)) and live["metadata"]["uid"] == uid:
        if (patch := make_patch(live)) is None:
            return live
        with ignore_status(404, 409):
            return await client.patch("Node", "", name, patch)
    return {}


def _taint_patch(node: Object, faulty: list[Object], record: TaintRecord) -> Object:
    """Return a patch that replaces the node's faulty taints with `faulty`, and stores the record.

    A patch replaces the whole list of taints, so it is valid only for the version that it was made from.
    """
    annotations = {HEALTH_ANNOTATION: json.dumps(asdict(record))}
    metadata = {"annotations": annotations, "resourceVersion": node["metadata"]["resourceVersion"]}
    return {"metadata": metadata, "spec": {"taints": [*filterfalse(_is_faulty, _taints(node)), *faulty]}}


def _taints(node: Object) -> list[Object]:
    return dig(node, "spec", "taints") or []


def _is_faulty(entry: Object) -> bool:
    return bool((entry["key"], entry["effect"]) == (TAINT["key"], TAINT["effect"]))
