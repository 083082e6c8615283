"""`mode: MOUNT`: a volume that the configuration names, or else a privileged rclone sidecar."""

import json

from airflow_provider_konduktor._core.manifests.conventions import HOME, Object
from airflow_provider_konduktor._core.manifests.files import is_inside_a_mount, live_path
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings
from airflow_provider_konduktor._core.manifests.parts import Part, own_mount
from airflow_provider_konduktor._core.spec.load import LoadedTask
from airflow_provider_konduktor._core.spec.patches import MOUNTS

GCS_FUSE = "gcsfuse.csi.storage.gke.io"
SCRIPT = ["/bin/sh", f"{HOME}/job/mounts.sh"]


def mounts_part(loaded: LoadedTask, installation: InstallationSettings) -> Part:
    part, ours, names = Part(), {}, dict[str, str]()
    for index, mount in enumerate(loaded.mounts):
        if not mount.live or is_inside_a_mount(mount, loaded):
            continue
        path, name = (
            live_path(index) if mount.target.startswith("~") else mount.target,
            f"konduktor-bucket-{index}",
        )
        if not (found := loaded.layers.bucket_volume(mount.live)):
            ours[index] = mount.live
            part.mount(path, name, {"emptyDir": {}}, mountPropagation="HostToContainer")
            continue
        source = json.dumps(found[0]).replace("$BUCKET", mount.live.bucket)
        # The kubelet never starts a pod that has one claim as two volumes.
        part.mount(
            path,
            names.setdefault(source, name),
            json.loads(source),
            **({"subPath": found[1]} if found[1] else {}),
        )
        if found[0].get("csi", {}).get("driver") == GCS_FUSE:
            part.annotations["gke-gcsfuse/volumes"] = "true"
    if ours:
        part.scripts.append("mounts.sh")
        part.texts["mounts"] = "".join(f"{index}\t{url}\n" for index, url in ours.items())
        part.volumes.append({"name": "konduktor-cache", "emptyDir": {}})
        part.containers.append(_sidecar(installation, list(ours)))
    return part


def _sidecar(installation: InstallationSettings, indexes: list[int]) -> Object:
    shared = (
        {
            "name": f"konduktor-bucket-{index}",
            "mountPath": live_path(index),
            "mountPropagation": "Bidirectional",
        }
        for index in indexes
    )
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
        "volumeMounts": [own_mount("job"), own_mount("state"), own_mount("cache"), *shared],
    }


def lend_credentials(pod: Object) -> None:
    """The sidecar reaches buckets as the task's own container does."""
    [main] = pod["containers"]
    for sidecar in (each for each in pod["initContainers"] if each["name"] == MOUNTS):
        own = {entry["name"] for entry in sidecar.get("env", ())}
        lent = (each for each in main["env"] if each["name"].startswith(("RCLONE_", "AWS_", "GOOGLE_")))
        sidecar["env"] = [each for each in lent if each["name"] not in own] + sidecar.get("env", [])
        sidecar["volumeMounts"] += [each for each in main["volumeMounts"] if each == own_mount("keys")]
        if "envFrom" in main:
            sidecar.setdefault("envFrom", main["envFrom"])
