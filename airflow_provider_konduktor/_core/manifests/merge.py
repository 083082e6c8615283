"""This module merges patches into an object, much as Kubernetes's strategic merge patch does."""

from typing import Any

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.object_validation import PATCH_KEY

KEYED_BY_NAME = "containers initContainers volumes env imagePullSecrets resourceClaims claims schedulingGates"
MERGE_KEYS = dict.fromkeys((*KEYED_BY_NAME.split(), "replicatedJobs", "rules"), "name") | {
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# Kubernetes would replace these lists. They are appended to, as in Konduktor, and a GPU pod thereby keeps its
# own toleration.
APPENDED = ("tolerations", "envFrom", "add", "drop", "volumeClaimPolicies")


def merged(base: Object, *patches: Object) -> Object:
    """Return `base` with each patch applied in turn. A value of None removes its key."""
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
    if not isinstance(patch, list):
        return patch
    if field in MERGE_KEYS or field in APPENDED:
        return _merged_list(base or [], patch, field)
    return [_merged(None, item, "") for item in patch if not _deletes(item)]


def _merged_list(items: list[Any], patch: list[Any], field: str) -> list[Any]:
    found = {_merge_key(item, field): item for item in items}
    for item in patch:
        key = _merge_key(item, field)
        if _deletes(item):
            found.pop(key, None)
        else:
            found[key] = _merged(_base_for(found.get(key), item, field), item, "")
    return list(found.values())


def _deletes(item: object) -> bool:
    return isinstance(item, dict) and PATCH_KEY in item


def _merge_key(item: Any, field: str) -> str:
    if not isinstance(item, dict):
        return str(item)
    if MERGE_KEYS.get(field) in item:
        return f"{item[MERGE_KEYS[field]]}/{item.get('protocol', 'TCP')}/{item.get('whenUnsatisfiable')}"
    return str(sorted((key, str(value)) for key, value in item.items() if key != PATCH_KEY))


def _base_for(old: Object | None, new: Any, field: str) -> Object | None:
    """Return the part of an old list item that the new item is merged into.

    A variable or a volume has only one source, so a new source replaces the old.
    """
    if old and field == "volumes" and len(new) > 1:
        return {key: value for key, value in old.items() if key in new}
    if old and field == "volumeMounts" and new.get("name", old.get("name")) != old.get("name"):
        return None
    return None if field == "env" and len(new) > 1 else old
