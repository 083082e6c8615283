"""What a job is called, and whose it is. An upgrade must go on recognising these names and labels."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

PREFIX = "airflow-provider-konduktor/"
OWNER_LABEL = PREFIX + "owner"
INSTALLATION_LABEL = PREFIX + "installation"
# On a job that is meant to outlive its task.
DETACHED_LABEL = PREFIX + "detached"
STALL_ANNOTATION = PREFIX + "stall-seconds"
RECORD_ANNOTATION = PREFIX + "record"
OUTPUT_ANNOTATION = PREFIX + "output-uri"
# On a pod: JSON with the keys of each Secret whose values are kept out of its log.
HIDDEN_ANNOTATION = PREFIX + "hidden"
# On each object of a server, and on its pods: the Deployment's name.
SERVER_LABEL = PREFIX + "server"
# On a Deployment: JSON with the version that serves, and the rollout under way.
ROLLOUT_ANNOTATION = PREFIX + "rollout"
# On a server's pod: how the names of its Secrets begin. It changes when their content does.
STEM_ANNOTATION = PREFIX + "secrets"
# On a short Job that looks at a node, and on its pod: what it is for.
PROBE_LABEL = PREFIX + "probe"
# On a node: JSON with the faults that it was tainted for.
HEALTH_ANNOTATION = PREFIX + "health"
MANAGED_BY = {"app.kubernetes.io/managed-by": "airflow-provider-konduktor"}
# What JobSet's webhook takes for a task of 100,000 pods.
MAX_NAME = 41
# How the name of a job of ours ends, as a pattern.
SUFFIX = "-[0-9a-f]{10}"


def _derive(token: str, purpose: str, length: int) -> str:
    return hashlib.sha256(f"{purpose}:{token}".encode()).hexdigest()[:length]


def owner_of(token: str) -> str:
    return _derive(token, "owner", 32)


def job_name(wanted: str, token: str, longest: int = MAX_NAME) -> str:
    """A DNS-1035 name. The suffix is long enough for a sweep of many thousand jobs with one stem."""
    unaccented = unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode()
    stem = re.sub(r"[^a-z0-9]+", "-", unaccented.lower()).strip("-")
    if not stem[:1].isalpha():
        stem = f"job-{stem}"
    suffix = f"-{_derive(token, 'name', 10)}"
    return stem[: min(longest, MAX_NAME) - len(suffix)].rstrip("-") + suffix


def stem_for(wanted: str) -> str:
    return job_name(wanted, "").rpartition("-")[0]


def label_value(text: str) -> str:
    """`text` if a label can hold it. Otherwise a likeness with a hash, so that no two texts give the same."""
    likeness = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("_.-")
    if likeness == text and len(text) <= 63:
        return text
    return f"{likeness[:52]}-{_derive(text, 'label', 10)}".lstrip("-")


@dataclass(frozen=True)
class Identity:
    """The identity of one job, or of one version of a server.

    Attributes:
        token: Random, and kept by whoever launched the job. It never goes to the cluster as it is.
        origin: The task instance: dag-id, task-id, run-id and map-index.
        installation: Which Airflow that task instance is in.
        detached: Whether the task ends without waiting for the job.
        continues: The `lineage` of the earlier job whose work this one goes on with.
        server: For a server, its name. `name` is then only the stem of its Secrets' names.
    """

    name: str
    namespace: str
    token: str = field(repr=False)
    origin: Mapping[str, str] = field(default_factory=dict)
    installation: str | None = None
    detached: bool = False
    continues: str | None = None
    server: str | None = None

    @property
    def lineage(self) -> str:
        """The name of the first job of this work. Its checkpoints are kept under that."""
        return self.continues or self.name

    @property
    def barrier_token(self) -> str:
        return _derive(self.token, "barrier", 32)

    @property
    def labels(self) -> dict[str, str]:
        origin = {PREFIX + key: label_value(value) for key, value in self.origin.items()}
        if self.installation:
            origin[INSTALLATION_LABEL] = label_value(self.installation)
        if self.detached:
            origin[DETACHED_LABEL] = "true"
        whose = {SERVER_LABEL: self.server} if self.server else {OWNER_LABEL: owner_of(self.token)}
        return MANAGED_BY | whose | origin

    @property
    def annotations(self) -> dict[str, str]:
        return {PREFIX + key: value for key, value in self.origin.items()}

    def metadata(self, name: str) -> dict[str, Any]:
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": self.labels,
            "annotations": self.annotations,
        }
