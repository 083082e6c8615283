"""Describe a job and its end, in values that trigger events and the task state store hold as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from airflow_provider_konduktor import exceptions
from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.errors import error_class
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import JOB_UID_LABEL

COMPLETED, FAILED, DELETED, UNKNOWN = "Completed", "Failed", "Deleted", "Unknown"
FINAL_STATES = (COMPLETED, FAILED, DELETED)
RARE_KEYS = ("node_failures", "result_is_lost", "request")


def job_uid(jobset: Object) -> str:
    """Return the UID of the job's first JobSet, which stays the job's when that JobSet is replaced."""
    metadata = jobset["metadata"]
    return str(metadata.get("labels", {}).get(JOB_UID_LABEL, metadata["uid"]))


@dataclass(frozen=True)
class JobRef:
    """Identifies a job. Without a `uid`, it means whichever JobSet has the name."""

    name: str
    namespace: str
    uid: str | None = None

    @classmethod
    def of(cls, jobset: Object) -> "JobRef":
        return cls(jobset["metadata"]["name"], jobset["metadata"]["namespace"], job_uid(jobset))

    def matches(self, jobset: Object) -> bool:
        """Return whether a JobSet that has this name is this job's."""
        return self.uid in (None, jobset["metadata"]["uid"], job_uid(jobset))


@dataclass(frozen=True)
class JobSummary:
    """A job's state, size, usage and result.

    Attributes:
        state: Pending, Suspended, Running, Completed, Failed or Deleted. It is Unknown after a ClusterError.
        resources: The entry of the task's resources that the job has, if there was a choice.
    """

    name: str
    namespace: str
    uid: str | None
    state: str
    num_nodes: int = 0
    restarts: int = 0
    queued_seconds: float | None = None
    run_seconds: float | None = None
    gpu_seconds: float | None = None
    result: Any = None
    output_uri: str | None = None
    checkpoint_uri: str | None = None
    resources: dict[str, Any] | None = None

    @property
    def ref(self) -> JobRef:
        return JobRef(self.name, self.namespace, self.uid)


@dataclass(frozen=True)
class Failure:
    """Says why a job, or the wait for it, failed.

    Attributes:
        kind: The name of the exception to raise.
        exception: The last line of the trainer's own traceback.
        output_uri: Where the outputs of the attempt that failed are, if it left any.
    """

    kind: str
    summary: str
    rank: int | None = None
    node: str | None = None
    exit_code: int | None = None
    last_lines: list[str] = field(default_factory=list)
    exception: str | None = None
    output_uri: str | None = None

    def error(self) -> exceptions.KonduktorError:
        kind = error_class(self.kind)
        if issubclass(kind, exceptions.JobFailed):
            return kind(self.summary, self.rank, self.node, self.exit_code, self.last_lines)
        return kind(self.summary)


@dataclass(frozen=True)
class Outcome:
    """Says how the wait for a job ended.

    Attributes:
        failure: None if the job completed, or if it goes on.
        last_lines: The end of each rank's log, under a label such as "rank 0".
        node_failures: The failures that point at a node, for the next try to avoid it.
        result_is_lost: Whether the job completed, but its result cannot be read from rank 0's pod or log.
        request: What the job's launcher has to do before the job can go on. See `LauncherRequest`.
    """

    job: JobSummary
    failure: Failure | None = None
    last_lines: dict[str, list[str]] = field(default_factory=dict)
    node_failures: list[dict[str, str]] = field(default_factory=list)
    result_is_lost: bool = False
    request: dict[str, Any] | None = None

    @property
    def gave_up(self) -> bool:
        """Return whether a deadline ended the wait while the job was still live.

        The state Unknown does not count, since it means that the wait itself failed.
        """
        return self.failure is not None and self.job.state not in (*FINAL_STATES, UNKNOWN)

    @property
    def reason_to_stop(self) -> str:
        return f"the wait has ended with {self.failure and self.failure.kind}"

    @property
    def was_deleted(self) -> bool:
        return self.job.state == DELETED

    @property
    def stalled(self) -> bool:
        return self.failure is not None and self.failure.kind == "JobStalled"

    def to_json(self) -> dict[str, Any]:
        failure = self.failure and asdict(self.failure)
        rare = {key: value for key in RARE_KEYS if (value := getattr(self, key))}
        return asdict(self.job) | {"failure": failure, "last_lines": self.last_lines} | rare

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Outcome":
        """Parse an outcome and drop unknown keys, since the triggerer may be upgraded before the workers."""
        failure = data["failure"] and Failure(**known_keys(Failure, data["failure"]))
        job = JobSummary(**known_keys(JobSummary, data))
        rest = {key: data[key] for key in ("last_lines", *RARE_KEYS) if key in data}
        return cls(job, failure, **rest)


def result_failure(job: JobSummary, cause: ValueError) -> Failure:
    outputs = f" Its outputs are in {job.output_uri}." if job.output_uri else ""
    return Failure("ResultError", f"{job.name} completed, but its result.json {cause}.{outputs}")
