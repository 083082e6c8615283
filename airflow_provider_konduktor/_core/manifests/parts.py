"""Each feature of a pod, such as files, buckets or SSH, describes what it needs as a Part."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.resources import files

from airflow_provider_konduktor._core.manifests.conventions import HOME, PRIVATE_DIR, Object, values_secret

# This meets the `restricted` Pod Security level, whatever the task's own container uses.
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
    """A Part holds what one feature adds to a rank's pod and to the job's Secrets.

    Attributes:
        variables: Default environment variables, which a pod_config or the task may override. A dict value is
            a `valueFrom`.
        mounts: The volume mounts of the task's container.
        containers: Init containers and sidecars.
        scripts: The names of the files in scripts/ that the feature runs.
        text_files: Generated files, by name, which are mounted beside the scripts.
        values: The entries of the job's Secret of values.
        key_files: The keys of `values` that are also mounted as files.
        masked_keys: The Secret's name and the key of each value that must be masked in logs.
        notes: Lines for the task log.
    """

    variables: dict[str, object] = field(default_factory=dict)
    volumes: list[Object] = field(default_factory=list)
    mounts: list[Object] = field(default_factory=list)
    containers: list[Object] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    scripts: list[str] = field(default_factory=list)
    text_files: dict[str, str] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict, repr=False)
    key_files: list[str] = field(default_factory=list)
    masked_keys: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def combine(cls, parts: Iterable["Part"]) -> "Part":
        combined = cls()
        for part in parts:
            for name, collection in vars(combined).items():
                add = collection.update if isinstance(collection, dict) else collection.extend
                add(getattr(part, name))
        return combined

    def mount(self, path: str, name: str, source: Mapping[str, object], **options: object) -> None:
        """Add a volume, and mount it in the task's container."""
        self.volumes.append({"name": name, **source})
        self.mounts.append({"name": name, "mountPath": path, **options})

    def mount_private(self) -> None:
        self.mount(PRIVATE_DIR, "konduktor-private", {"emptyDir": {"medium": "Memory"}})

    def add_secret(self, job: str, key: str, value: str) -> Object:
        """Store a value in the job's own Secret, and return the `valueFrom` that refers to it."""
        self.values[key] = value
        return self.reference_secret(values_secret(job), key)

    def reference_secret(self, secret: str, key: str) -> Object:
        """Return the `valueFrom` for a key of a Secret, and have its value masked in logs."""
        self.masked_keys.append((secret, key))
        return {"secretKeyRef": {"name": secret, "key": key}}

    def add_secret_file(self, job: str, key: str, value: str) -> str:
        """Store a value in the job's own Secret, and return the path of the file that will hold it."""
        self.add_secret(job, key, value)
        self.key_files.append(key)
        return f"{KEYS_DIR}/{key}"


def read_script(name: str) -> str:
    return (files(__package__) / "scripts" / name).read_text()


def shared_mount(name: str) -> Object:
    """Return a mount of one of the provider's volumes, such as `job` or `state`, at its usual path."""
    return {"name": f"konduktor-{name}", "mountPath": f"{HOME}/{name}"}
