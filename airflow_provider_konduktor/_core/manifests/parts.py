"""What one feature adds to a rank's pod and to the job's Secrets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import HOME, Object

# Enough for the `restricted` Pod Security level, whatever the task's own container does.
UNPRIVILEGED = {
    "runAsNonRoot": True,
    "runAsUser": 65534,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
KEYS_DIR = f"{HOME}/keys"


@dataclass
class Part:
    """Variables are text, or a dict that is their `valueFrom`.

    Attributes:
        variables: Defaults, which a pod_config and the task may replace.
        mounts: Of the task's own container.
        containers: Init containers and sidecars.
        scripts: The names of the static scripts that it runs.
        texts: Files beside those scripts.
        values: The entries of the job's Secret of values. `key_files` names those that are also files.
        hidden: The keys of each Secret whose values no log may show.
    """

    variables: dict[str, object] = field(default_factory=dict)
    volumes: list[Object] = field(default_factory=list)
    mounts: list[Object] = field(default_factory=list)
    containers: list[Object] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    scripts: list[str] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict, repr=False)
    key_files: list[str] = field(default_factory=list)
    hidden: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Iterable["Part"]) -> "Part":
        whole = cls()
        for part in parts:
            for name, own in vars(whole).items():
                (own.update if isinstance(own, dict) else own.extend)(getattr(part, name))
        return whole

    def mount(self, path: str, name: str, source: Mapping[str, object], **options: object) -> None:
        self.volumes.append({"name": name, **source})
        self.mounts.append({"name": name, "mountPath": path, **options})

    def mount_private(self) -> None:
        self.mount(conventions.PRIVATE_DIR, "konduktor-private", {"emptyDir": {"medium": "Memory"}})

    def keep(self, job: str, key: str, value: str) -> Object:
        """Put a secret value in the job's own Secret. Returns the `valueFrom` that gives it."""
        self.values[key] = value
        return self.borrow(conventions.values_secret(job), key)

    def borrow(self, secret: str, key: str) -> Object:
        self.hidden.append((secret, key))
        return {"secretKeyRef": {"name": secret, "key": key}}

    def keep_as_file(self, job: str, key: str, value: str) -> str:
        self.keep(job, key, value)
        self.key_files.append(key)
        return f"{KEYS_DIR}/{key}"


def own_mount(name: str) -> Object:
    """For another container than the task's: the volume `job`, `state` or `keys`, at the same place."""
    return {"name": f"konduktor-{name}", "mountPath": f"{HOME}/{name}"}
