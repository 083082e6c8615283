"""Read the fields that Kubernetes objects of every kind have in common."""

from datetime import datetime

from airflow_provider_konduktor._core.manifests.conventions import Object


def parse_time(stamp: str) -> float:
    """Return an RFC 3339 timestamp as Unix time."""
    return datetime.fromisoformat(stamp).timestamp()


def condition(item: Object, kind: str) -> Object:
    """Return the object's condition of that type, or {}."""
    conditions = item.get("status", {}).get("conditions") or ()
    return next((entry for entry in conditions if entry["type"] == kind), {})


def is_terminating(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]
