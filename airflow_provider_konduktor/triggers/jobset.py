"""Wait for a JobSet in the triggerer."""

from airflow_provider_konduktor._runtime.arguments import (
    DEFAULT_CONN_ID,
    LogRanks,
    Seconds,
    check_log_ranks,
    check_seconds,
)
from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor._runtime.triggerer.job_trigger_run import JobTriggerOptions, JobTriggerRun
from airflow_provider_konduktor.triggers.base import FollowingTrigger


class JobSetTrigger(FollowingTrigger):
    """Follows one JobSet, streams its logs, and fires once with the outcome.

    The event has the keys of a job's summary, `last_lines`, and `failure`, which is None on success.
    Airflow stores these arguments as plain text, so they hold a connection's id and never its content.

    Args:
        name: The JobSet's name.
        namespace: By default the connection's.
        konduktor_conn_id: As for `KonduktorHook`.
        uid: Wait for that very JobSet, and fail if it is gone. Without it, wait for one to appear.
        log_ranks: The ranks whose logs to stream, or "all".
        queue_timeout: Fire with a QueueTimeout if no rank has a node for this long.
        startup_timeout: Fire with a StartupError if the ranks take longer than this to start.
        min_seconds: Fire no sooner than this after starting.
        owns_job: Stop the job if a limit passes, or a person ends or clears the deferred task.
    """

    _stored = ("uid", "log_ranks", "queue_timeout", "startup_timeout", "owns_job")
    _classpath = "airflow_provider_konduktor.triggers.jobset.JobSetTrigger"

    def __init__(
        self,
        name: str,
        namespace: str | None = None,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        *,
        uid: str | None = None,
        log_ranks: LogRanks = (),
        queue_timeout: Seconds = None,
        startup_timeout: Seconds = None,
        min_seconds: float = 0,
        owns_job: bool = False,
    ) -> None:
        super().__init__(name, namespace, konduktor_conn_id, min_seconds, owns_job)
        self.uid = uid
        self.log_ranks = check_log_ranks(log_ranks)
        self.queue_timeout = check_seconds("queue_timeout", queue_timeout)
        self.startup_timeout = check_seconds("startup_timeout", startup_timeout)
        self.owns_job = owns_job

    def _new_run(self) -> JobTriggerRun:
        return JobTriggerRun(copy_options(JobTriggerOptions, self), self.task_instance, self.log)
