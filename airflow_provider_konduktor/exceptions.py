"""This provider's errors have a type for each cause, so that a retry policy can tell them apart."""

from collections.abc import Sequence

from airflow.sdk.exceptions import AirflowException, AirflowFailException


class KonduktorError(AirflowException):
    """This is the base class of every error that the provider raises."""


class SpecError(KonduktorError, AirflowFailException):
    """The task file or an argument is wrong.

    A retry would not help, so Airflow does not retry the task.
    """


class ClusterError(KonduktorError):
    """The cluster could not be found or reached, or it refused a request."""


class StorageError(KonduktorError):
    """A bucket or a git repository could not be used."""


class SecretError(KonduktorError):
    """A secret that the task names is missing, or cannot be used."""


class QueueTimeout(KonduktorError):
    """No rank was scheduled onto a node within `queue_timeout`."""


class StartupError(KonduktorError):
    """The ranks did not all start within `startup_timeout`, or they can never start."""


class ResultError(KonduktorError, AirflowFailException):
    """The job completed, but its result.json cannot be used.

    Airflow does not retry the task, since the work is done.
    """


class JobFailed(KonduktorError):
    """The job ended without completing.

    Attributes:
        summary: The cause, in one line.
        rank: The rank that failed first, if one did.
        node: That rank's node.
        exit_code: That rank's exit code.
        last_lines: The end of that rank's log.
    """

    def __init__(
        self,
        summary: str,
        rank: int | None = None,
        node: str | None = None,
        exit_code: int | None = None,
        last_lines: Sequence[str] = (),
    ) -> None:
        super().__init__(summary)
        self.summary = summary
        self.rank = rank
        self.node = node
        self.exit_code = exit_code
        self.last_lines = list(last_lines)

    def __str__(self) -> str:
        return _with_lines(self.summary, "Its last lines:", self.last_lines)


class OOMKilled(JobFailed):
    """A rank ran out of memory."""


class JobDisrupted(JobFailed):
    """The cluster ended the job, and the job's own code was not at fault."""


class JobTimeout(JobFailed):
    """The job ran for longer than its time limit."""


class JobStalled(JobFailed):
    """No rank printed anything for `job_config.stall_seconds`."""


class OutputsNotSaved(JobFailed, AirflowFailException):
    """A rank wrote outputs, but the job has no bucket to save them in.

    A retry would end in the same way, so Airflow does not retry the task.
    """


class RolloutFailed(KonduktorError):
    """A new version of a server failed to become ready or to stay so, or cannot be promoted.

    Attributes:
        summary: The cause, and which version is serving, in one line.
        reason: The cause in a word, such as CrashLoopBackOff, OOMKilled, ErrImagePull or Timeout.
        pod: The new pod that failed, if one did.
        last_lines: The end of that pod's log.
        rolled_back: Whether the Deployment was rolled back to its previous version.
    """

    def __init__(
        self,
        summary: str,
        reason: str = "",
        pod: str | None = None,
        last_lines: Sequence[str] = (),
        rolled_back: bool = False,
    ) -> None:
        super().__init__(summary)
        self.summary = summary
        self.reason = reason
        self.pod = pod
        self.last_lines = list(last_lines)
        self.rolled_back = rolled_back

    def __str__(self) -> str:
        return _with_lines(self.summary, "The new pod's last lines:", self.last_lines)


def _with_lines(summary: str, heading: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"{summary} {heading}", *lines]) if lines else summary
