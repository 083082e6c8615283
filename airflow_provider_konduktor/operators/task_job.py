"""The one job of a task instance, across its tries."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.execution_time.context import NEVER_EXPIRE

from airflow_provider_konduktor.arguments import chosen_ranks
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.hooks.connection import load_settings
from airflow_provider_konduktor.hooks.session import Session, open_session
from airflow_provider_konduktor.jobs import stop
from airflow_provider_konduktor.jobs.follow import Following
from airflow_provider_konduktor.jobs.outcome import COMPLETED, DELETED, FAILED, UNKNOWN, JobRef, Outcome
from airflow_provider_konduktor.jobs.plan import new_token
from airflow_provider_konduktor.jobs.startup import Timeouts
from airflow_provider_konduktor.jobs.state import JobState
from airflow_provider_konduktor.jobs.submit import find_own, own_dependents, submit
from airflow_provider_konduktor.manifests.identity import owner_of
from airflow_provider_konduktor.operators.planning import origin_of, plan_run
from airflow_provider_konduktor.reporting import conclude, log_event
from airflow_provider_konduktor.triggers.jobset import HANDOVER_SECONDS, JobSetTrigger

if TYPE_CHECKING:
    from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator

STORE_KEY = "konduktor.job"


@dataclass(frozen=True)
class Ticket:
    """Written to the task state store before the job is created, so that a later try can find it.

    Attributes:
        max_tries: Airflow changes it when a person clears the task, and not on a retry.
        uid: Set once the JobSet is known to have been created.
        outcome: Set once the job has completed, before its JobSet is deleted.
    """

    token: str
    name: str
    namespace: str
    max_tries: int
    uid: str | None = None
    outcome: dict[str, Any] | None = None


@contextmanager
def task_job(operator: KonduktorLaunchOperator, context: Context) -> Iterator[TaskJob]:
    with open_session(load_settings(operator.konduktor_conn_id)) as session:
        yield TaskJob(operator, context, session)


class TaskJob:
    def __init__(self, operator: KonduktorLaunchOperator, context: Context, session: Session) -> None:
        self._operator = operator
        self._context = context
        self._session = session
        self._log = operator.log
        stored: Any = context["task_state_store"].get(STORE_KEY)
        self._ticket = Ticket(**stored) if stored else None

    @property
    def outcome(self) -> Outcome | None:
        """That of a job which an earlier try saw complete."""
        return Outcome.from_json(self._ticket.outcome) if self._ticket and self._ticket.outcome else None

    def submit_or_adopt(self) -> JobRef:
        if (ticket := self._ticket) is None:
            return self._submit()
        cleared = ticket.max_tries != self._context["ti"].max_tries
        if self.outcome and not cleared:
            self._log.info("An earlier try saw %s complete, so nothing runs again.", ticket.name)
            return self.outcome.job.ref
        jobset = self._session.call(find_own, ticket.namespace, ticket.name, owner_of(ticket.token))
        if jobset is None:
            # A create that was cut off may yet land. Under the same name it cannot make a second job.
            return self._submit(unfinished=None if ticket.uid or cleared else ticket)
        state = JobState(jobset, ())
        if cleared or state.phase == DELETED:
            self._log.info(
                "Stopping %s, from an earlier try, and waiting until its pods are gone.", ticket.name
            )
            self._session.call(stop.delete_and_wait, state.ref)
            return self._submit()
        if state.phase == FAILED:
            self._log.info("%s, from an earlier try, failed. Starting a new job.", ticket.name)
            return self._submit()
        self._log.info("Adopting JobSet %s/%s, from an earlier try.", ticket.namespace, ticket.name)
        self._session.call(own_dependents, jobset)
        self._keep(replace(ticket, uid=state.ref.uid))
        return state.ref

    def _submit(self, unfinished: Ticket | None = None) -> JobRef:
        plan = plan_run(self._operator, self._context, self._session.settings)
        namespace = self._session.namespace(self._operator.namespace)
        identity = plan.identity(new_token(), namespace, origin_of(self._context))
        if unfinished and unfinished.namespace == namespace:
            identity = replace(identity, token=unfinished.token, name=unfinished.name)
        objects = plan.objects(identity)
        for note in plan.notes:
            self._log.info("%s", note)
        ticket = Ticket(identity.token, identity.name, namespace, self._context["ti"].max_tries)
        self._keep(ticket)
        ref = self._session.call(submit, objects)
        self._keep(replace(ticket, uid=ref.uid))
        self._log.info("Created JobSet %s/%s.", ref.namespace, ref.name)
        return ref

    def trigger(self, ref: JobRef) -> JobSetTrigger:
        operator = self._operator
        return JobSetTrigger(
            ref.name,
            ref.namespace,
            operator.konduktor_conn_id,
            uid=ref.uid,
            log_ranks=operator.log_ranks,
            queue_timeout=operator.queue_timeout,
            startup_timeout=operator.startup_timeout,
            min_seconds=HANDOVER_SECONDS,
        )

    def follow(self, ref: JobRef) -> Outcome:
        operator = self._operator
        how = Following(
            chosen_ranks(operator.log_ranks), Timeouts(operator.queue_timeout, operator.startup_timeout)
        )
        outcome = self._session.follow(ref, how, lambda event: log_event(self._log, event))
        assert outcome is not None
        return outcome

    def finish(self, outcome: Outcome) -> dict[str, Any]:
        job, action = outcome.job, self._operator.on_finish_action
        if job.state == COMPLETED and self._ticket:
            self._keep(replace(self._ticket, outcome=outcome.to_json()))
        if job.state not in (COMPLETED, FAILED, DELETED, UNKNOWN):
            self._log.info("Stopping %s.", job.name)
            self._delete(job.ref)
        elif job.state in (COMPLETED, FAILED):
            if action == "delete" or (action == "delete_succeeded" and not outcome.failure):
                self._delete(job.ref)
            else:
                self._log.info("JobSet %s/%s is kept for 7 days.", job.namespace, job.name)
        return conclude(self._log, self._context, outcome)

    def _delete(self, ref: JobRef) -> None:
        try:
            self._session.call(stop.delete, ref)
        except ClusterError as error:  # The job's own outcome is the one to report.
            self._log.warning("JobSet %s/%s could not be deleted. %s", ref.namespace, ref.name, error)

    def _keep(self, ticket: Ticket) -> None:
        self._context["task_state_store"].set(STORE_KEY, asdict(ticket), retention=NEVER_EXPIRE)
        self._ticket = ticket
