"""Lay a patch over an object, as Kubernetes's strategic merge does."""

from typing import Any

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.object_validation import DELETE

NAMED = "containers initContainers volumes env imagePullSecrets resourceClaims claims schedulingGates"
KEYS = dict.fromkeys((*NAMED.split(), "replicatedJobs", "rules"), "name") | {
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# Kubernetes would replace these. Konduktor adds to them, and a GPU pod must keep its own toleration.
ADDED_TO = ("tolerations", "envFrom", "add", "drop", "volumeClaimPolicies")


def merged(base: Object, *patches: Object) -> Object:
    for patch in patches:
        base = _merged(base, patch, "")
    return base


def _merged(base: Any, patch: Any, field: str) -> Any:
    if isinstance(patch, dict):
        result = dict(base or {})
        for key, value in patch.items():
            if value is None:
                result.pop(key, None)
            else:
                result[key] = _merged(result.get(key), value, key)
        return result
    if isinstance(patch, list):
        return _merged_list(list(base or ()) if field in KEYS or field in ADDED_TO else None, patch, field)
    return patch


def _merged_list(items: list[Any] | None, patch: list[Any], field: str) -> list[Any]:
    if items is None:
        return [_merged(None, item, "") for item in patch if not _deletes(item)]
    found = {_identity(item, field): item for item in items}
    for item in patch:
        key = _identity(item, field)
        if _deletes(item):
            found.pop(key, None)
        else:
            found[key] = _merged(_kept(found.get(key), item, field), item, "")
    return list(found.values())


def _deletes(item: object) -> bool:
    return isinstance(item, dict) and DELETE in item


def _identity(item: Any, field: str) -> str:
    if not isinstance(item, dict):
        return str(item)
    if KEYS.get(field) in item:
        return f"{item[KEYS[field]]}/{item.get('protocol', 'TCP')}/{item.get('whenUnsatisfiable')}"
    return str(sorted((key, str(value)) for key, value in item.items() if key != DELETE))


def _kept(old: Object | None, new: Any, field: str) -> Object | None:
    """A variable has one source, as does a volume, so a new one replaces the old."""
    if old and field == "volumes" and len(new) > 1:
        return {key: value for key, value in old.items() if key in new}
    if old and field == "volumeMounts" and new.get("name", old.get("name")) != old.get("name"):
        return None
    return None if field == "env" and len(new) > 1 else old
