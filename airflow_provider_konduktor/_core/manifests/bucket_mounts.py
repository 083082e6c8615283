"""This module implements `mode: MOUNT`, with a configured volume or else a privileged rclone sidecar."""

import json

from airflow_provider_konduktor._core.manifests.conventions import HOME, Object
from airflow_provider_konduktor._core.manifests.files import bucket_mount_path, is_inside_bucket_mount
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings
from airflow_provider_konduktor._core.manifests.parts import Part, shared_mount
from airflow_provider_konduktor._core.spec.loaded import LoadedTask
from airflow_provider_konduktor._core.spec.patches import MOUNTS

GCS_FUSE = "gcsfuse.csi.storage.gke.io"
SCRIPT = ["/bin/sh", f"{HOME}/job/mounts.sh"]


def mounts_part(loaded: LoadedTask, installation: InstallationSettings) -> Part:
    part = Part()
    rclone_mounts = {}
    volume_names: dict[str, str] = {}
    for index, mount in enumerate(loaded.mounts):
        if not mount.mounted or is_inside_bucket_mount(mount, loaded):
            continue
        path = bucket_mount_path(index) if mount.target.startswith("~") else mount.target
        name = f"konduktor-bucket-{index}"
        if not (configured := loaded.layers.bucket_volume(mount.mounted)):
            rclone_mounts[index] = mount.mounted
            part.mount(path, name, {"emptyDir": {}}, mountPropagation="HostToContainer")
            continue
        volume, sub_path = configured
        source = json.dumps(volume).replace("$BUCKET", mount.mounted.bucket)
        # Equal sources share a name, since the kubelet never starts a pod that has one claim as two volumes.
        name = volume_names.setdefault(source, name)
        part.mount(path, name, json.loads(source), **({"subPath": sub_path} if sub_path else {}))
        if volume.get("csi", {}).get("driver") == GCS_FUSE:
            part.annotations["gke-gcsfuse/volumes"] = "true"
    if rclone_mounts:
        part.scripts.append("mounts.sh")
        part.text_files["mounts"] = "".join(f"{index}\t{url}\n" for index, url in rclone_mounts.items())
        part.volumes.append({"name": "konduktor-cache", "emptyDir": {}})
        part.containers.append(_sidecar(installation, list(rclone_mounts)))
    return part


def _sidecar(installation: InstallationSettings, indexes: list[int]) -> Object:
    buckets = [{"name": f"konduktor-bucket-{each}", "mountPath": bucket_mount_path(each)} for each in indexes]
    shared = (mount | {"mountPropagation": "Bidirectional"} for mount in buckets)
    return {
        "name": MOUNTS,
        "image": installation.rclone_image,
        "restartPolicy": "Always",
        "command": [*SCRIPT, "serve"],
        "securityContext": {"privileged": True, "runAsUser": 0, "runAsNonRoot": False},
        "startupProbe": {
            "exec": {"command": [*SCRIPT, "has_started"]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 600,
        },
        "volumeMounts": [shared_mount("job"), shared_mount("state"), shared_mount("cache"), *shared],
    }


def copy_credentials_to_sidecar(pod: Object) -> None:
    """Give the mounts sidecar the same bucket credentials as the task's container."""
    [main] = pod["containers"]
    for sidecar in (each for each in pod["initContainers"] if each["name"] == MOUNTS):
        own_names = {entry["name"] for entry in sidecar.get("env", ())}
        copied = (each for each in main["env"] if each["name"].startswith(("RCLONE_", "AWS_", "GOOGLE_")))
        sidecar["env"] = [each for each in copied if each["name"] not in own_names] + sidecar.get("env", [])
        sidecar["volumeMounts"] += [each for each in main["volumeMounts"] if each == shared_mount("keys")]
        if "envFrom" in main:
            sidecar.setdefault("envFrom", main["envFrom"])
