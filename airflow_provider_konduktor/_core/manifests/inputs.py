"""What a job's objects are made from, besides its spec."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.files import Mount

# For what only a run knows. It passes for a label's value, an image's tag and a name.
PLACEHOLDER = "known-at-run-time"


@dataclass(frozen=True)
class InstallationSettings:
    """What the connection and Airflow add to a task's pods and objects."""

    pull_secrets: tuple[str, ...] = ()
    helper_image: str = conventions.HELPER_IMAGE
    variables: Mapping[str, str] = field(default_factory=dict)
    id: str | None = None
    rclone_image: str = conventions.RCLONE_IMAGE
    tailscale_image: str = conventions.TAILSCALE_IMAGE


@dataclass(frozen=True)
class Archive:
    """A local file or folder, as a tar.

    Attributes:
        digest: Of the tar.
        file_mode: The permissions of a single file. None for a folder.
        packed: The tar, compressed, if that is small enough for a Secret.
        parts: Otherwise the digests of its parts, which are in the bucket under those names.
    """

    digest: str
    file_mode: int | None = None
    packed: bytes | None = field(default=None, repr=False)
    parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class PodAccess:
    """How a pod reaches one kind of store. With no keys, it does so as its service account.

    Attributes:
        keys: For S3 the access key's id and its secret. For Google a service account's key, as JSON.
        authority: The certificates to trust for `endpoint`.
    """

    scheme: str
    keys: tuple[str, ...] = field(default=(), repr=False)
    anonymous: bool = False
    endpoint: str | None = None
    region: str | None = None
    virtual_hosts: bool = False
    verify_tls: bool = True
    authority: str | None = None


@dataclass
class ResolvedInputs:
    """What the worker has gathered for one job.

    Attributes:
        commit: That of a git workdir.
        values: Those of `secret_envs` that Airflow keeps.
        found: The cluster's Secrets that the job names.
        has_aibrix: Whether the cluster has AIBrix's PodAutoscaler.
        offline: Nothing was asked of the cluster or of Airflow, since the objects are only to be shown.
    """

    archives: dict[Mount, Archive] = field(default_factory=dict)
    commit: str | None = None
    access: PodAccess | None = None
    values: dict[str, str] = field(default_factory=dict, repr=False)
    found: dict[str, Object] = field(default_factory=dict, repr=False)
    has_aibrix: bool = False
    offline: bool = False
