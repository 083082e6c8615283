"""Wait for a JobSet in the triggerer."""

from dataclasses import replace

from airflow_provider_konduktor._core.jobs.actions import lookup, stop
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts
from airflow_provider_konduktor._core.jobs.status.outcome import UNKNOWN, Failure, JobRef, JobSummary, Outcome
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitor, JobMonitorOptions
from airflow_provider_konduktor._runtime.arguments import (
    DEFAULT_CONN_ID,
    LogRanks,
    Seconds,
    check_log_ranks,
    check_seconds,
    chosen_ranks,
)
from airflow_provider_konduktor._runtime.metrics import STOPPED, report_job
from airflow_provider_konduktor._runtime.triggerer.saved_position import SavedPosition
from airflow_provider_konduktor.exceptions import ClusterError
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
    _if_not_stopped = "may still run. KonduktorCleanupOperator would stop it."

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

    async def _see_it_through(self, saved: SavedPosition) -> Outcome:
        await saved.claim(opened=self.owns_job)
        outcome = saved.verdict or await self._follow(saved)
        await saved.close(save=True)
        if self.owns_job and outcome.gave_up:
            # Now, since a paused DAG or a full pool can keep the task from a worker for long.
            await saved.keep_verdict(outcome)
            return replace(
                outcome, last_lines=outcome.last_lines | await self._stopper.stop(outcome.reason_to_stop)
            )
        if self.owns_job and outcome.job.state == UNKNOWN:
            await saved.end_wait()
        return outcome

    async def _follow(self, saved: SavedPosition) -> Outcome:
        timeouts = Timeouts(self.queue_timeout, self.startup_timeout)
        how = JobMonitorOptions(
            chosen_ranks(self.log_ranks), timeouts, position=saved.position, owned=self.owns_job
        )
        try:
            async with self._connect() as (cluster, namespace):
                return await self._show(
                    JobMonitor(cluster, JobRef(self.name, namespace, self.uid), how).events(), Outcome, saved
                )
        except ClusterError as error:
            # As an event, so that the task raises the same error as it would without deferring.
            job = JobSummary(self.name, self.namespace or "", self.uid, UNKNOWN)
            return Outcome(job, Failure("ClusterError", str(error)))

    async def _stop(self, reason: str) -> dict[str, list[str]]:
        async with self._connect() as (cluster, namespace):
            ref = JobRef(self.name, namespace, self.uid)
            if not (
                stopped := await stop.delete_unless_over(cluster, await lookup.find_jobset(cluster, ref))
            ):
                return {}
            self.log.info("Stopped %s, because %s.", ref.name, reason)
            if self.task_instance:
                report_job(self.task_instance, await stop.usage_of(cluster, stopped), STOPPED)
            return await lookup.unstreamed_last_lines(
                cluster, JobRef.of(stopped), chosen_ranks(self.log_ranks)
            )
