"""What the task state store holds of a task's job or rollout."""

from dataclasses import asdict, dataclass
from typing import Any

from airflow.sdk import NEVER_EXPIRE, Context  # type: ignore[attr-defined]

from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.manifests.identity import owner_of

STORE_KEY = "konduktor.job"


@dataclass(frozen=True)
class SubmissionRecord:
    """Written before the job is created, so that a later try can find it.

    Attributes:
        max_tries: Airflow changes it when a person clears the task, and not on a retry.
        uid: Set once the JobSet is known to have been created, and to own its other objects.
        outcome: Set once the job has completed, before its JobSet is deleted.
        queue_timeout: The default for the operator's, since a try that adopts the job reads no file.
        lineage: The name under which its checkpoints are kept, where that is not its own.
        reported: Whether its failure has gone to the metrics.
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
    """Holds the task's current record. It names the only job that can exist, wherever a try was cut off."""

    def __init__(self, context: Context) -> None:
        self.record = SubmissionRecord.load(context)
        self._context = context

    @property
    def was_cleared(self) -> bool:
        """Return whether a person has cleared the task since the record was written."""
        return self.record is not None and self.record.max_tries != self._context["ti"].max_tries

    def save(self, record: SubmissionRecord) -> None:
        self.record = record
        self._context["task_state_store"].set(STORE_KEY, asdict(record), retention=NEVER_EXPIRE)
