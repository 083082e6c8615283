"""This module defines a job's names and ownership labels.

They are stored in the cluster, so every later version must still recognise them.
"""

import hashlib
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

PREFIX = "airflow-provider-konduktor/"
OWNER_LABEL = PREFIX + "owner"
INSTALLATION_LABEL = PREFIX + "installation"
# This marks a job that is meant to outlive its task.
DETACHED_LABEL = PREFIX + "detached"
STALL_ANNOTATION = PREFIX + "stall-seconds"
RECORD_ANNOTATION = PREFIX + "record"
OUTPUT_ANNOTATION = PREFIX + "output-uri"
# "false" lets the next attempt start beside a pod on a lost node. A user's own manifest may set this one.
WAIT_FOR_LOST_ANNOTATION = PREFIX + "wait-for-lost-pods"
AVOIDED_ANNOTATION = PREFIX + "avoided-nodes"
NODE_FAILURES_ANNOTATION = PREFIX + "node-failures"
REPLACEMENT_ANNOTATION = PREFIX + "replacement"
# This marks a JobSet that a user suspended while it was waiting to be replaced.
HELD_ANNOTATION = PREFIX + "held"
# This holds the last replacement that ended with the same JobSet being resumed.
RESUMED_ANNOTATION = PREFIX + "resumed"
PREDECESSORS_ANNOTATION = PREFIX + "predecessors"
# This holds JSON with the entries of a task file's resources, and which of them the JobSet or Deployment has.
ENTRIES_ANNOTATION = PREFIX + "entries"
# This label marks a Service that says which other cluster a job or a server is in, in this annotation.
LOCATION_KEY = PREFIX + "location"
# On a JobSet that replaces another, and on its pods, this holds the UID of the job's first JobSet.
JOB_UID_LABEL = PREFIX + "job-uid"
# On the pods of such a JobSet, this holds how many JobSets came before it.
REPLACEMENTS_LABEL = PREFIX + "replacements"
ORIGIN_KEYS = {PREFIX + key for key in ("dag-id", "task-id", "run-id", "map-index")}
# On a pod, this holds JSON with the keys of each Secret whose values are masked in its log.
HIDDEN_ANNOTATION = PREFIX + "hidden"
# On each object and pod of a server, this holds the Deployment's name.
SERVER_LABEL = PREFIX + "server"
# On a Deployment, this holds JSON with the version that is serving and the rollout in progress.
ROLLOUT_ANNOTATION = PREFIX + "rollout"
# On a server's pod, this holds the prefix of its Secrets' names, which changes with their content.
SECRETS_ANNOTATION = PREFIX + "secrets"
# On a canary's Deployment and pods, this holds the name of the stable Deployment.
CANARY_LABEL = PREFIX + "canary-of"
# This marks a PodDisruptionBudget or an HTTPRoute that the provider wrote, and not the user.
GENERATED_ANNOTATION = PREFIX + "generated"
# This marks a Deployment whose manifest has no strategy, while a rollout has given it one.
TEMPORARY_STRATEGY_ANNOTATION = PREFIX + "temporary-strategy"
# On a Job that probes a node, and on its pod, this holds the probe's purpose.
PROBE_LABEL = PREFIX + "probe"
# On a node, this holds JSON with the faults for which the node was tainted.
HEALTH_ANNOTATION = PREFIX + "health"
MANAGED_BY = {"app.kubernetes.io/managed-by": "airflow-provider-konduktor"}
# This is the longest name that JobSet's webhook accepts for a task of 100,000 pods.
MAX_NAME = 41
# Every job's name ends with this pattern.
SUFFIX = "-[0-9a-f]{10}"


def _derive(token: str, purpose: str, length: int) -> str:
    return hashlib.sha256(f"{purpose}:{token}".encode()).hexdigest()[:length]


def owner_of(token: str) -> str:
    """Return the value of the owner label for the job that was launched with this token."""
    return _derive(token, "owner", 32)


def job_name(wanted: str, token: str, longest: int = MAX_NAME) -> str:
    """Return a DNS-1035 name made of `wanted` and a suffix that is derived from the token.

    The suffix is long enough to be unique in a sweep of many thousand jobs with the same prefix.
    """
    unaccented = unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode()
    stem = re.sub(r"[^a-z0-9]+", "-", unaccented.lower()).strip("-")
    if not stem[:1].isalpha():
        stem = f"job-{stem}"
    suffix = f"-{_derive(token, 'name', 10)}"
    return stem[: min(longest, MAX_NAME) - len(suffix)].rstrip("-") + suffix


def name_prefix(wanted: str) -> str:
    """Return the part before the suffix in the name of any job that is named after `wanted`."""
    return job_name(wanted, "").rpartition("-")[0]


def label_value(text: str) -> str:
    """Return `text` if it is a valid label value, or else a sanitized form that a hash keeps unique."""
    sanitized = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("_.-")
    if sanitized == text and len(text) <= 63:
        return text
    return f"{sanitized[:52]}-{_derive(text, 'label', 10)}".lstrip("-")


@dataclass(frozen=True)
class Identity:
    """An Identity names and labels one job, or one version of a server.

    Attributes:
        token: A random value that the launcher keeps. Only hashes of it are sent to the cluster.
        origin: The task instance's dag-id, task-id, run-id and map-index.
        installation: The id of the Airflow installation that runs the task instance.
        detached: Whether the task ends without waiting for the job.
        continues: The `lineage` of the earlier job that this job resumes.
        sequence: How many jobs the task instance has had before this one. Only the latest may save
            checkpoints.
        server: A server's name. For a server, `name` is only the prefix of its Secrets' names.
    """

    name: str
    namespace: str
    token: str = field(repr=False)
    origin: Mapping[str, str] = field(default_factory=dict)
    installation: str | None = None
    detached: bool = False
    continues: str | None = None
    sequence: int = 0
    server: str | None = None

    @property
    def lineage(self) -> str:
        """Return the name of the first job in this chain of resumes, under which checkpoints are kept."""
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
        owner = {SERVER_LABEL: self.server} if self.server else {OWNER_LABEL: owner_of(self.token)}
        return MANAGED_BY | owner | origin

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
