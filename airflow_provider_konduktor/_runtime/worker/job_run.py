"""The one job of a task instance, as one try of it sees it: start or adopt, wait, and end."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from airflow_provider_konduktor._core.jobs.actions import lookup, stop
from airflow_provider_konduktor._core.jobs.actions.dependents import delete_unowned_dependents
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts
from airflow_provider_konduktor._core.jobs.status.outcome import (
    COMPLETED,
    DELETED,
    FAILED,
    UNKNOWN,
    JobRef,
    Outcome,
)
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.arguments import LogRanks, chosen_ranks
from airflow_provider_konduktor._runtime.connection.session import Interrupted
from airflow_provider_konduktor._runtime.metrics import STOPPED, report_job
from airflow_provider_konduktor._runtime.prepare.options import SpecOptions
from airflow_provider_konduktor._runtime.reporting import conclude, event_logger, log_last_lines
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor._runtime.worker import stop_policy
from airflow_provider_konduktor._runtime.worker.job_adoption import Adoption
from airflow_provider_konduktor._runtime.worker.submission_record import SubmissionRecord
from airflow_provider_konduktor._runtime.worker.task_run import TaskRun, deferral_error
from airflow_provider_konduktor.exceptions import KonduktorError


@dataclass(frozen=True)
class LaunchOptions(SpecOptions):
    queue_timeout: float | None
    log_ranks: LogRanks
    on_finish_action: str


class JobRun(TaskRun):
    """One try of a launch: it creates or adopts the task's one job, waits for it, and cleans up."""

    def __init__(self, options: LaunchOptions, task: TaskHandle, resumed: bool = False) -> None:
        super().__init__(task)
        self._options = options
        self._resumed = resumed
        self._streamed = chosen_ranks(options.log_ranks)

    @property
    def outcome(self) -> Outcome | None:
        """That of a job which an earlier try saw complete."""
        record = self._submission.record
        return (
            Outcome.from_json(record.outcome)
            if record and record.outcome and not self._submission.was_cleared
            else None
        )

    @property
    def queue_timeout(self) -> float | None:
        record = self._submission.record
        return self._options.queue_timeout or (record.queue_timeout if record else None)

    def submit_or_adopt(self) -> JobRef:
        if outcome := self.outcome:
            self._log.info("An earlier try saw %s complete, so nothing runs again.", outcome.job.name)
            return outcome.job.ref
        ref = Adoption(self._options, self._task, self._submission, self._session).submit_or_adopt()
        self._task.link_to(self._session, "JobSet", ref.name, ref.namespace)
        self._fail_if_ended_from_outside()
        return ref

    def follow(self, ref: JobRef) -> Outcome:
        timeouts = Timeouts(self.queue_timeout, self._options.startup_timeout)
        how = JobMonitorOptions(self._streamed, timeouts, owned=True)
        outcome = self._session.follow(ref, how, event_logger(self._log))
        assert outcome is not None
        return outcome

    def outcome_despite(self, error: Exception) -> Outcome:
        """After a deferral that failed or timed out. A job that has ended meanwhile is not lost for that."""
        record = self._submission.record
        jobset = record and self._session.call(lookup.find_own, record.ref, record.owner)
        if jobset and JobState(jobset, ()).ending:
            how = JobMonitorOptions(self._streamed)
            if outcome := self._session.follow(JobRef.of(jobset), how, lambda event: None):
                return outcome
        raise deferral_error(error, self._options.execution_timeout) from None

    def finish(self, outcome: Outcome) -> dict[str, Any]:
        job, failure, record = outcome.job, outcome.failure, self._submission.record
        if job.state in (COMPLETED, FAILED, DELETED) and not self.outcome:
            report_job(self._context["ti"], job, job.state)
        if job.state == FAILED and record:
            self._submission.save(replace(record, reported=True))
        if job.state == COMPLETED and record:
            self._submission.save(replace(record, outcome=Outcome(job, failure).to_json()))
        # With UNKNOWN the wait failed, and the job may well be healthy.
        self._has_ended = job.state != UNKNOWN
        if job.state in (COMPLETED, FAILED):
            self._tidy(outcome)
        elif outcome.gave_up:
            self._stop(
                outcome.reason_to_stop,
                None if outcome.stalled else self._streamed,
            )
        return conclude(self._log, self._context, outcome, self._resumed)

    def _abandon(self, error: BaseException) -> None:
        record = self._submission.record
        if record is None or record.outcome:
            return
        if reason := stop_policy.reason_to_stop(error, self._context):
            # The triggerer's own log may have been lost.
            self._stop(reason, () if self._resumed else self._streamed)
        elif record.uid or isinstance(error, Interrupted):
            self._log.info("%s is left as it is, for the next try to find.", record.name)

    def _stop(self, reason: str, streamed: Container[int] | None) -> None:
        """Then print the last lines of the ranks that were not `streamed`, unless that is None."""
        if (record := self._submission.record) is None:
            return
        try:
            self._session.ignore_sigterm()
            stopped = self._session.call(stop.stop_own, record.ref, record.owner)
        except KonduktorError as error:  # The cause of the stop is the one to report.
            advice = "Delete it by hand, or with KonduktorCleanupOperator."
            self._log.error(
                "JobSet %s/%s could not be stopped. %s %s", record.namespace, record.name, advice, error
            )
            return
        if stopped:
            self._log.info("Stopped %s, because %s.", record.name, reason)
            report_job(self._context["ti"], self._session.call(stop.usage_of, stopped), STOPPED)
        if record.uid is None:
            self._discard_loose(record)
        if stopped and streamed is not None:
            with suppress(KonduktorError, TimeoutError):
                lines = self._session.call(
                    lookup.unstreamed_last_lines,
                    JobRef.of(stopped),
                    streamed,
                    seconds=timings.last_lines_after_stop,
                )
                log_last_lines(self._log, lines)

    def _discard_loose(self, record: SubmissionRecord) -> None:
        """A creation that was cut off may have left objects that nothing owns."""
        try:
            self._session.call(delete_unowned_dependents, record.ref, record.owner)
        except KonduktorError as error:
            self._log.error("The Secrets of %s are left for KonduktorCleanupOperator. %s", record.name, error)

    def _tidy(self, outcome: Outcome) -> None:
        job, action = outcome.job, self._options.on_finish_action
        if action == "keep" or (action == "delete_succeeded" and outcome.failure):
            self._log.info("JobSet %s/%s is kept for its TTL, at least 7 days.", job.namespace, job.name)
            return
        try:
            self._session.call(stop.delete, job.ref, seconds=timings.finished_job_delete_timeout)
        except (KonduktorError, TimeoutError) as error:  # The job's own outcome is the one to report.
            self._log.warning(
                "JobSet %s/%s was not deleted, and goes when its TTL ends. %s", job.namespace, job.name, error
            )
