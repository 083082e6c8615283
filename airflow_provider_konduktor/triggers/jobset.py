"""Wait for a JobSet in the triggerer."""

from typing import Any

from airflow_provider_konduktor._runtime import arguments
from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor._runtime.triggerer.job_trigger_run import JobTriggerOptions, JobTriggerRun
from airflow_provider_konduktor.triggers.base import FollowingTrigger


class JobSetTrigger(FollowingTrigger):
    """Follow one JobSet, stream its logs, and fire once with its outcome.

    The event has the keys of a job's summary, `last_lines`, and `failure`, which is None on success.
    Airflow stores these arguments as plain text, so they hold a connection's id and never its content.

    Args:
        name: The JobSet's name.
        namespace: The JobSet's namespace. Defaults to the connection's.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        uid: The JobSet's UID. If given, the trigger reports a failure when that JobSet is gone. Otherwise it
            waits for a JobSet with the name to appear.
        log_ranks: The ranks whose logs to stream, or "all".
        queue_timeout: Report a QueueTimeout if no rank has a node for this long.
        startup_timeout: Report a StartupError if the ranks take longer than this to start.
        min_seconds: The shortest time from the trigger's start to its event.
        owns_job: If true, stop the job when a timeout passes, or when a user ends or clears the task.
        task_connection: The task's own connection and namespace. Only `KonduktorLaunchOperator` sets this,
            for a job with several entries. The trigger then also fires when the job needs the task.
        until_scheduled: If true, fire as soon as the job has its nodes.
    """

    _stored = ("uid", "log_ranks", "queue_timeout", "startup_timeout", "owns_job")
    _classpath = "airflow_provider_konduktor.triggers.jobset.JobSetTrigger"

    def __init__(
        self,
        name: str,
        namespace: str | None = None,
        konduktor_conn_id: str | None = arguments.DEFAULT_CONN_ID,
        *,
        uid: str | None = None,
        log_ranks: arguments.LogRanks = (),
        queue_timeout: arguments.Seconds = None,
        startup_timeout: arguments.Seconds = None,
        min_seconds: float = 0,
        owns_job: bool = False,
        task_connection: dict[str, str | None] | None = None,
        until_scheduled: bool = False,
    ) -> None:
        super().__init__(name, namespace, konduktor_conn_id, min_seconds, owns_job)
        self.uid = uid
        self.log_ranks = arguments.check_log_ranks(log_ranks)
        self.queue_timeout = arguments.check_seconds("queue_timeout", queue_timeout)
        self.startup_timeout = arguments.check_seconds("startup_timeout", startup_timeout)
        self.owns_job = owns_job
        self.task_connection = task_connection
        self.until_scheduled = until_scheduled

    def serialize(self) -> tuple[str, dict[str, Any]]:
        classpath, stored = super().serialize()
        # These are left out unless they are set, so that a triggerer which is upgraded last can run the rest.
        return classpath, stored | {
            name: value for name in ("task_connection", "until_scheduled") if (value := getattr(self, name))
        }

    def _new_run(self) -> JobTriggerRun:
        return JobTriggerRun(copy_options(JobTriggerOptions, self), self.task_instance, self.log)
