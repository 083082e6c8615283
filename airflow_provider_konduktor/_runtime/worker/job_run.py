"""The one job of a task instance, as one try of it sees it: start or adopt, wait, and end."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import (
    AirflowTaskTerminated,
    AirflowTaskTimeout,
    TaskDeferralTimeout,
    TaskDeferred,
)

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
from airflow_provider_konduktor._runtime.arguments import chosen_ranks
from airflow_provider_konduktor._runtime.connection.session import Interrupted, Session, open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from airflow_provider_konduktor._runtime.metrics import STOPPED, report_job
from airflow_provider_konduktor._runtime.reporting import conclude, log_event, log_last_lines
from airflow_provider_konduktor._runtime.worker import stop_policy
from airflow_provider_konduktor._runtime.worker.job_adoption import Adoption
from airflow_provider_konduktor._runtime.worker.submission_record import SubmissionRecord
from airflow_provider_konduktor.exceptions import KonduktorError
from airflow_provider_konduktor.triggers.jobset import JobSetTrigger

if TYPE_CHECKING:
    from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator


@contextmanager
def task_job(operator: KonduktorLaunchOperator, context: Context, resumed: bool = False) -> Iterator[TaskJob]:
    """However the block ends, the job goes on only if something will come to follow it."""
    with ExitStack() as stack:
        job = TaskJob(operator, context, stack, resumed)
        try:
            yield job
        except TaskDeferred:
            raise
        except BaseException as error:
            job.abandon(error)
            raise


class TaskJob:
    def __init__(
        self, operator: KonduktorLaunchOperator, context: Context, stack: ExitStack, resumed: bool
    ) -> None:
        self._operator = operator
        self._context = context
        self._stack = stack
        self._log = operator.log
        self._resumed = resumed
        self._settled = False
        self._adoption = Adoption(operator, context)

    @cached_property
    def _session(self) -> Session:
        """Opened on first use, so that a job's outcome is reported even if its connection cannot be read."""
        session = self._stack.enter_context(open_session(load_settings(self._operator.konduktor_conn_id)))
        self._stack.enter_context(self._operator._waking(session.interrupt))
        return session

    @property
    def outcome(self) -> Outcome | None:
        """That of a job which an earlier try saw complete."""
        record = self._adoption.record
        return (
            Outcome.from_json(record.outcome)
            if record and record.outcome and not self._adoption.cleared
            else None
        )

    @property
    def _queue_timeout(self) -> float | None:
        record = self._adoption.record
        return self._operator.queue_timeout or (record.queue_timeout if record else None)

    def submit_or_adopt(self) -> JobRef:
        if outcome := self.outcome:
            self._log.info("An earlier try saw %s complete, so nothing runs again.", outcome.job.name)
            return outcome.job.ref
        ref = self._adoption.submit_or_adopt(self._session)
        self._operator._link_to(
            self._context, "JobSet", ref.name, ref.namespace, self._session.settings.grafana_url
        )
        # A worker hears of it only at its next heartbeat, and a task that had deferred by then never would.
        if reason := stop_policy.ended_from_outside(stop_policy.own_state(self._context)):
            raise AirflowTaskTerminated(reason)
        return ref

    def hand_over(self, ref: JobRef) -> JobSetTrigger:
        operator = self._operator
        trigger = JobSetTrigger(
            ref.name,
            ref.namespace,
            operator.konduktor_conn_id,
            uid=ref.uid,
            log_ranks=operator.log_ranks,
            queue_timeout=self._queue_timeout,
            startup_timeout=operator.startup_timeout,
            min_seconds=timings.min_deferral,
            owns_job=True,
        )
        trigger._bookmark(self._context["ti"]).open_wait()
        return trigger

    def follow(self, ref: JobRef) -> Outcome:
        operator = self._operator
        timeouts = Timeouts(self._queue_timeout, operator.startup_timeout)
        how = JobMonitorOptions(chosen_ranks(operator.log_ranks), timeouts, owned=True)
        outcome = self._session.follow(ref, how, lambda event: log_event(self._log, event))
        assert outcome is not None
        return outcome

    def outcome_despite(self, error: Exception) -> Outcome:
        """After a deferral that failed or timed out. A job that has ended meanwhile is not lost for that."""
        record = self._adoption.record
        jobset = record and self._session.call(lookup.find_own, record.ref, record.owner)
        if jobset and JobState(jobset, ()).ending:
            how = JobMonitorOptions(chosen_ranks(self._operator.log_ranks))
            if outcome := self._session.follow(JobRef.of(jobset), how, lambda event: None):
                return outcome
        if isinstance(error, TaskDeferralTimeout):
            raise AirflowTaskTimeout(f"execution_timeout ({self._operator.execution_timeout}) has passed.")
        raise error

    def finish(self, outcome: Outcome) -> dict[str, Any]:
        job, failure, record = outcome.job, outcome.failure, self._adoption.record
        if job.state in (COMPLETED, FAILED, DELETED) and not self.outcome:
            report_job(self._context["ti"], job, job.state)
        if job.state == FAILED and record:
            self._adoption.keep(replace(record, reported=True))
        if job.state == COMPLETED and record:
            self._adoption.keep(replace(record, outcome=Outcome(job, failure).to_json()))
        # With UNKNOWN the wait failed, and the job may well be healthy.
        self._settled = job.state != UNKNOWN
        if job.state in (COMPLETED, FAILED):
            self._tidy(outcome)
        elif outcome.gave_up:
            self._stop(
                outcome.reason_to_stop,
                None if outcome.stalled else chosen_ranks(self._operator.log_ranks),
            )
        return conclude(self._log, self._context, outcome, self._resumed)

    def abandon(self, error: BaseException) -> None:
        """The try is ending with `error`."""
        record = self._adoption.record
        if self._settled or record is None or record.outcome:
            return
        if reason := stop_policy.reason_to_stop(error, self._context):
            # The triggerer's own log may have been lost.
            self._stop(reason, () if self._resumed else chosen_ranks(self._operator.log_ranks))
        elif record.uid or isinstance(error, Interrupted):
            self._log.info("%s is left as it is, for the next try to find.", record.name)

    def _stop(self, reason: str, streamed: Container[int] | None) -> None:
        """Then print the last lines of the ranks that were not `streamed`, unless that is None."""
        if (record := self._adoption.record) is None:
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
        job, action = outcome.job, self._operator.on_finish_action
        if action == "keep" or (action == "delete_succeeded" and outcome.failure):
            self._log.info("JobSet %s/%s is kept for its TTL, at least 7 days.", job.namespace, job.name)
            return
        try:
            self._session.call(stop.delete, job.ref, seconds=timings.finished_job_delete_timeout)
        except (KonduktorError, TimeoutError) as error:  # The job's own outcome is the one to report.
            self._log.warning(
                "JobSet %s/%s was not deleted, and goes when its TTL ends. %s", job.namespace, job.name, error
            )
