"""A rank's volumes: our own, and the task's claims."""

from collections.abc import Iterator

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import HOME, Object
from airflow_provider_konduktor._core.manifests.parts import KEYS_DIR
from airflow_provider_konduktor._core.spec.task import Task
from airflow_provider_konduktor._core.spec.volumes import Volume


def own_volumes(name: str, key_files: list[str]) -> dict[str, Object]:
    """Each volume, by where it is mounted. Empty ones are writable by any user."""
    volumes: dict[str, Object] = {
        f"{HOME}/job": {"name": "konduktor-job", "secret": {"secretName": conventions.scripts_secret(name)}},
        f"{HOME}/state": {"name": "konduktor-state", "emptyDir": {}},
        conventions.OUTPUT_DIR: {"name": "konduktor-output", "emptyDir": {}},
        "/dev/shm": {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
    }
    if key_files:
        keys = {
            "secretName": conventions.values_secret(name),
            "items": [{"key": each, "path": each} for each in key_files],
        }
        volumes[KEYS_DIR] = {"name": "konduktor-keys", "secret": keys}
    return volumes


def _named(task: Task) -> Iterator[tuple[str, str, Volume]]:
    """A claim that is mounted twice is one volume: the kubelet never starts a pod that has it as two."""
    names: dict[str, str] = {}
    for path, volume in task.volumes.items():
        yield names.setdefault(volume.name or path, f"konduktor-claim-{len(names)}"), path, volume


def claim_mounts(task: Task) -> list[Object]:
    return [
        {"name": name, "mountPath": path} | ({"subPath": volume.sub_path} if volume.sub_path else {})
        for name, path, volume in _named(task)
    ]


def claim_volumes(task: Task) -> list[Object]:
    """Those that exist already. The JobSet controller adds a job's others. A server's are each pod's own."""
    claims = {name: volume.name for name, _, volume in _named(task) if volume.name}
    volumes = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim}} for name, claim in claims.items()
    ]
    for each in claim_templates(task) if task.server else ():
        volumes.append({"name": each["metadata"].pop("name"), "ephemeral": {"volumeClaimTemplate": each}})
    return volumes


def claim_templates(task: Task) -> list[Object]:
    """The JobSet makes one claim of each, which all ranks and all attempts share."""
    templates = []
    for name, _, volume in _named(task):
        if volume.size:
            mode = volume.config.access_mode or ("ReadWriteMany" if task.num_nodes > 1 else "ReadWriteOnce")
            spec = {"accessModes": [mode], "resources": {"requests": {"storage": str(volume.size)}}}
            spec |= {"storageClassName": kind} if (kind := volume.config.storage_class_name) else {}
            templates.append({"metadata": {"name": name, "labels": volume.labels}, "spec": spec})
    return templates
