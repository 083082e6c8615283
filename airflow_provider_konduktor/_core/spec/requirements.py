"""What a task asks for that only its configuration, or the operator, can give."""

from collections.abc import Collection, Iterator

from airflow_provider_konduktor._core.spec.files import WORKDIR, Mount, is_within
from airflow_provider_konduktor._core.spec.layers import Layers
from airflow_provider_konduktor._core.spec.sections import Remark
from airflow_provider_konduktor._core.spec.task import Task

NO_WAY_TO_MOUNT = (
    "is a mount of {bucket}, and the configuration has no way to mount it. For a copy, whose changes stay "
    "in the pod, set mode: COPY. For a mount, name a CSI volume under kubernetes.bucket_volumes, or set "
    "kubernetes.privileged_mounts: true."
)


def unmet_needs(task: Task, layers: Layers, secret_envs: Collection[str]) -> Iterator[Remark]:
    for name, value in task.secrets.values.items():
        if value is None and name not in secret_envs:
            yield ("secrets", name), f'has no value. Pass secret_envs={{"{name}": "variable:..."}}.'
    if task.resources.job_config.checkpoint_seconds and not layers.bucket:
        path = ("resources", "job_config", "checkpoint_seconds")
        yield path, "needs a bucket to save to. Give the connection a bucket."
    for written, entry in task.file_mounts.items():
        if entry.uses_name and not (entry.store or layers.bucket):
            yield ("file_mounts", written, "store"), "is required to find that bucket. Give s3 or gcs."
    mounts = task.mounts(layers.bucket)
    said: set[object] = set()
    for index, mount in enumerate(mounts):
        if mount.key not in said and (problem := _problem(mount, mounts[:index], mounts, task, layers)):
            said.add(mount.key)
            yield mount.key, problem


def _problem(
    mount: Mount, earlier: list[Mount], mounts: list[Mount], task: Task, layers: Layers
) -> str | None:
    if twin := next((each for each in earlier if each.target == mount.target), None):
        return f"is the same place as {'.'.join(twin.key)}. Keep one."
    if mount.live and not (layers.bucket_volume(mount.live) or layers.last("privileged_mounts")):
        return NO_WAY_TO_MOUNT.format(bucket=mount.live)
    if mount.live and mount.target in (*task.volumes, "~", WORKDIR):
        return "would be mounted over a volume, the home folder or the workdir. Choose a folder of its own."
    for other in mounts:
        if other.live and other.key != mount.key and is_within(mount.target, other.target):
            return f"lies in the mount {other.key[-1]}, and so would be written to its bucket. Move it."
    return None
