"""Record a task's job or rollout in the task state store, which outlives retries."""

from dataclasses import asdict, dataclass, field
from typing import Any

from airflow.sdk import NEVER_EXPIRE, Context  # type: ignore[attr-defined]

from airflow_provider_konduktor._airflow.retries import was_cleared_since
from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.manifests.identity import owner_of

STORE_KEY = "konduktor.job"


@dataclass(frozen=True)
class SubmissionRecord:
    """A record that is saved before a job is created, so that a later try can find the job.

    Attributes:
        max_tries: The task's `max_tries`, which Airflow changes on a Clear, but not on a retry.
        uid: The job's UID, once its JobSet is known to exist and to own its other objects.
        outcome: The outcome of a job that has completed. It is saved before the JobSet is deleted.
        queue_timeout: The default for the operator's argument. A try that adopts the job reads no task file.
        lineage: The name under which the job's checkpoints are kept, if that is not its own name.
        reported: Whether the job's failure has been counted in the metrics. For a server, whether its
            rollout got no nodes, so that the next entry is tried.
        sequence: How many jobs the task instance has had before this one.
        node_failures: The failures of this job and of earlier ones that point at a node.
        connection: The address of the cluster that the job is in, or None for the task's own connection.
        cluster_count: How many clusters the entries of the task's resources name, or 0 if there is no choice.
        out_of_memory: The most memory with which a job of this task instance has run out of it.
        handover: What the next JobSet carries over, while the job is between two clusters. `uid` is set for
            as long as the record names the cluster that the job is leaving.
        ended_at: When a job with several clusters was seen to end, or was stopped. Its pods are gone
            `grace_seconds` later.
        tried: The indexes of the entries that a server has had in this try.
        stable: For a canary, whose Deployment `name` is, the name of the server.
    """

    token: str
    name: str
    namespace: str
    max_tries: int
    uid: str | None = None
    outcome: dict[str, Any] | None = None
    queue_timeout: float | None = None
    lineage: str | None = None
    reported: bool = False
    sequence: int = 0
    node_failures: list[dict[str, str]] = field(default_factory=list)
    connection: str | None = None
    cluster_count: int = 0
    out_of_memory: int | None = None
    handover: dict[str, Any] | None = None
    ended_at: float | None = None
    grace_seconds: int = 0
    tried: list[int] = field(default_factory=list)
    stable: str | None = None

    @classmethod
    def load(cls, context: Context) -> "SubmissionRecord | None":
        stored: Any = context["task_state_store"].get(STORE_KEY)
        return cls(**known_keys(cls, stored)) if stored else None

    @property
    def ref(self) -> JobRef:
        return JobRef(self.name, self.namespace, self.uid)

    @property
    def owner(self) -> str:
        return owner_of(self.token)


class Submission:
    """The task's current record, which names the only job that can exist, wherever a try was cut off."""

    def __init__(self, context: Context) -> None:
        self.record = SubmissionRecord.load(context)
        self._context = context

    @property
    def was_cleared(self) -> bool:
        """Return whether a person has cleared the task since the record was written."""
        return self.record is not None and was_cleared_since(self.record.max_tries, self._context)

    def save(self, record: SubmissionRecord) -> None:
        self.record = record
        self._context["task_state_store"].set(STORE_KEY, asdict(record), retention=NEVER_EXPIRE)
