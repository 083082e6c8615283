"""These models describe the entries under `volumes`."""

import posixpath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from airflow_provider_konduktor._core.spec.fields import Boolean, Labels, Name, NonBlankText
from airflow_provider_konduktor._core.spec.resources import Disk
from airflow_provider_konduktor._core.spec.sections import Section

MAX_VOLUMES = 100
CHECKPOINT_DIR, CHECKPOINT_VARIABLE = "/konduktor/checkpoint", "KONDUKTOR_CHECKPOINT_DIR"


def _mount_path(path: str) -> str:
    if not path.startswith("/") or ":" in path or not path.strip("/"):
        raise ValueError("is not a path to mount at. Give a full one, such as /data")
    clean = "/" + posixpath.normpath(path).lstrip("/")
    is_offered = clean in (CHECKPOINT_DIR, "/konduktor/output") or clean.startswith("/konduktor/workdir/")
    if f"{clean}/".startswith("/konduktor/") and not is_offered:
        raise ValueError("is where the pod keeps its own files. Choose another path")
    return clean


class ClaimConfig(Section):
    storage_class_name: Name | None = None
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany", "ReadOnlyMany", "ReadWriteOncePod"] | None = None


class Volume(Section):
    shorthand = "name"

    name: Name | None = Field(None, description="A PersistentVolumeClaim in the job's namespace.")
    sub_path: NonBlankText | None = Field(None, description="A folder of the volume to mount, not its root.")
    read_only: Boolean = Field(False, description="Mount it read-only.")
    size: Disk | None = Field(None, description="For a new claim, which is deleted with the JobSet.")
    type: Literal["k8s-pvc"] = "k8s-pvc"
    labels: Labels = {}
    config: ClaimConfig = Field(default_factory=ClaimConfig)

    @model_validator(mode="after")
    def _check_name_or_size(self) -> Self:
        if bool(self.name) == bool(self.size) or (self.name and self.model_fields_set & {"labels", "config"}):
            raise ValueError(
                "needs either the name of a PersistentVolumeClaim, or the size and config of a new one"
            )
        return self


def _check_paths(volumes: object) -> object:
    if isinstance(volumes, dict):
        if len(volumes) > MAX_VOLUMES:
            raise ValueError(f"has more than the limit of {MAX_VOLUMES}")
        if len(set(map(posixpath.normpath, volumes))) < len(volumes):
            raise ValueError("has one path twice. Keep one")
    return volumes


MountPath = Annotated[str, AfterValidator(_mount_path)]
Volumes = Annotated[dict[MountPath, Volume], BeforeValidator(_check_paths)]
