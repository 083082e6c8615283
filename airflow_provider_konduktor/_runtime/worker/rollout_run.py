"""The rollout of a task instance, as one try of it sees it: wait its turn, begin or adopt, and follow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTerminated, TaskDeferred

from airflow_provider_konduktor._airflow import deferrals, task_state
from airflow_provider_konduktor._core.monitor.events import Event, LogPosition
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.plan.server import ServerPlan, rollout_id
from airflow_provider_konduktor._core.serving import finish, lookup
from airflow_provider_konduktor._core.serving.history import RolloutHistory, RolloutPolicy
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.only_if_better import checked_metadata
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutOutcome, RolloutRef
from airflow_provider_konduktor._core.serving.preconditions import precheck
from airflow_provider_konduktor._core.serving.request import RolloutRequest, StartResult, StartStatus
from airflow_provider_konduktor._core.serving.start import start_rollout
from airflow_provider_konduktor._core.spec.load import LoadedTask
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.session import Session, open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from airflow_provider_konduktor._runtime.prepare.build import objects_to_serve
from airflow_provider_konduktor._runtime.prepare.plan import origin_of, plan_run
from airflow_provider_konduktor._runtime.reporting import conclude_rollout, log_event, returned
from airflow_provider_konduktor._runtime.worker import stop_policy
from airflow_provider_konduktor._runtime.worker.submission_record import SubmissionRecord
from airflow_provider_konduktor.exceptions import KonduktorError
from airflow_provider_konduktor.triggers.deployment import DeploymentTrigger

if TYPE_CHECKING:
    from airflow_provider_konduktor.operators.serve import KonduktorServeOperator


@contextmanager
def task_rollout(operator: KonduktorServeOperator, context: Context) -> Iterator[TaskRollout]:
    """However the block ends, the rollout goes on only if something will come to follow it."""
    with ExitStack() as stack:
        rollout = TaskRollout(operator, context, stack)
        try:
            yield rollout
        except (TaskDeferred, AirflowSkipException):
            raise
        except BaseException as error:
            rollout.abandon(error)
            raise


class TaskRollout:
    def __init__(self, operator: KonduktorServeOperator, context: Context, stack: ExitStack) -> None:
        self._operator = operator
        self._context = context
        self._stack = stack
        self._log = operator.log
        self._submission = SubmissionRecord.load(context)
        self._settled = False

    @cached_property
    def _session(self) -> Session:
        """Opened on first use, so that an ending is reported even if the connection cannot be read."""
        session = self._stack.enter_context(open_session(load_settings(self._operator.konduktor_conn_id)))
        self._stack.enter_context(self._operator._waking(session.interrupt))
        return session

    @property
    def _own(self) -> RolloutRef | None:
        """The one rollout that this task instance may have begun, wherever a try was cut off."""
        submission = self._submission
        return (
            RolloutRef(submission.name, submission.namespace, rollout_id(submission.token))
            if submission
            else None
        )

    @property
    def _was_cleared(self) -> bool:
        return self._submission is not None and self._submission.max_tries != self._context["ti"].max_tries

    def deploy(self) -> dict[str, Any]:
        while not (ref := self._adopt()):
            request, answer = self._begin()
            self._link_to(ref := request.ref)
            if answer.step is StartStatus.NO_BETTER:
                raise AirflowSkipException(answer.note)
            if answer.note:
                self._log.info("%s", answer.note)
            for warning in answer.warnings:
                self._log.warning("%s", warning)
            if answer.step is StartStatus.UNCHANGED:
                return self._finish(RolloutOutcome(self._summary(ref)))
            if answer.step is StartStatus.STARTED:
                self._log.info("Rolling out the Deployment %s/%s.", ref.namespace, ref.name)
                break
            self._after_turn(self._wait(replace(ref, rollout=answer.rollout), is_own=False))
        self._link_to(ref)
        # A worker hears of it only at its next heartbeat, and a task that had deferred by then never would.
        if reason := stop_policy.ended_from_outside(stop_policy.own_state(self._context)):
            raise AirflowTaskTerminated(reason)
        if self._operator.wait_for_completion:
            return self._finish(self._wait(ref, is_own=True))
        self._session.call(finish.converge_early, ref)
        new = self._record(ref).new
        summary = self._summary(ref)
        return returned(replace(summary, metadata=new.metadata) if new and new.id == ref.rollout else summary)

    def resume(self, event: dict[str, Any]) -> dict[str, Any]:
        ending = RolloutOutcome.from_json(event)
        if self._own and ending.rollout == self._own.rollout:
            return self._finish(ending)
        self._after_turn(ending)
        return self.deploy()

    def finish_if_served(self) -> dict[str, Any] | None:
        """After a deferral that failed or timed out. A rollout that has succeeded meanwhile is reported."""
        if self._was_cleared or not (ref := self._own):
            return None
        if not (verdict := self._record(ref).result_of(ref.rollout)) or verdict.failure:
            return None
        ending = self._session.follow_rollout(
            ref, RolloutMonitorOptions(is_own=True, seconds=0), lambda event: None
        )
        return self._finish(ending) if ending else None

    def abandon(self, error: BaseException) -> None:
        """The try is ending with `error`."""
        if (
            self._settled
            or not (ref := self._own)
            or not (reason := stop_policy.reason_to_stop(error, self._context))
        ):
            return
        try:
            self._session.ignore_sigterm()
            self._withdraw(ref, reason)
        except KonduktorError as trouble:  # The cause of the stop is the one to report.
            self._log.error("%s %s %s", ref.name, DeploymentTrigger._if_not_stopped, trouble)

    def _link_to(self, ref: RolloutRef) -> None:
        grafana = self._session.settings.grafana_url
        self._operator._link_to(self._context, "Deployment", ref.name, ref.namespace, grafana)

    def _adopt(self) -> RolloutRef | None:
        """The rollout of an earlier try, unless it failed or never began, or the task was cleared."""
        if not (ref := self._own):
            return None
        history = self._record(ref)
        verdict, is_under_way = (
            history.result_of(ref.rollout),
            history.in_progress and history.in_progress.id == ref.rollout,
        )
        if self._was_cleared:
            self._withdraw(ref, task_state.CLEARED)
        elif is_under_way or (verdict and not verdict.failure):
            self._log.info("Adopting the rollout of %s/%s, from an earlier try.", ref.namespace, ref.name)
            return ref
        return None

    def _begin(self) -> tuple[RolloutRequest, StartResult]:
        operator, session, ti = self._operator, self._session, self._context["ti"]
        plan = plan_run(operator, self._context, session.settings)
        assert isinstance(plan, ServerPlan)
        token, goals = new_token(), operator.only_if_better or {}
        ref = RolloutRef(
            plan.name, session.namespace(operator.namespace or plan.namespace), rollout_id(token)
        )
        terms = RolloutPolicy(
            timeout=operator.startup_timeout,
            queue_timeout=plan.layers.own.queue_timeout,
            rollback=operator.rollback,
            take_over=operator.take_over,
            by=f"{ti.dag_id}.{ti.task_id} in the run {ti.run_id}",
        )
        request = RolloutRequest(
            ref,
            plan.identity(token, ref.namespace, origin_of(self._context)),
            terms,
            checked_metadata(operator.metadata, goals),
            goals,
            keeps_selector=isinstance(plan.loaded, LoadedTask),
        )
        earlier, answer = self._own, session.call(precheck, request)
        if answer and answer.step is StartStatus.BLOCKED:
            return request, answer
        if not answer:
            desired = objects_to_serve(session, plan, request.identity, operator.storage_conn_id, self._log)
            self._submission = SubmissionRecord(token, ref.name, ref.namespace, ti.max_tries)
            self._submission.save(self._context)
            answer = session.call(start_rollout, request, desired)
        if earlier:  # Only now can no request of that try still land.
            session.call(finish.delete_unused_objects, earlier)
        return request, answer

    def _wait(self, ref: RolloutRef, is_own: bool) -> RolloutOutcome:
        """It defers, unless the first look ends the wait."""
        operator, position = self._operator, LogPosition()

        def on_event(event: Event) -> None:
            log_event(self._log, event)
            position.advance(event)

        how = RolloutMonitorOptions(
            is_own, until_gone=ref.rollout is None, seconds=0 if operator.deferrable else None
        )
        if ending := self._session.follow_rollout(ref, how, on_event):
            return ending
        trigger = DeploymentTrigger(
            ref.name,
            ref.namespace,
            operator.konduktor_conn_id,
            rollout=ref.rollout,
            owns_rollout=is_own,
            until_gone=how.until_gone,
            min_seconds=timings.min_deferral,
        )
        trigger.go_on_from(position, self._context["ti"])
        timeout = operator._time_left(self._context)
        deferrals.record_deferral(self._context)
        raise TaskDeferred(trigger=trigger, method_name="execute_complete", timeout=timeout)

    def _after_turn(self, ending: RolloutOutcome) -> None:
        if ending.failure and ending.failure.is_of_the_wait:
            raise ending.failure.error()
        if ending.rollout:
            self._log.info(
                "That rollout has ended. %s", ending.failure.summary if ending.failure else "It serves."
            )

    def _finish(self, ending: RolloutOutcome) -> dict[str, Any]:
        self._settled = not (ending.failure and ending.failure.is_of_the_wait)
        return conclude_rollout(self._log, self._context, ending)

    def _withdraw(self, ref: RolloutRef, reason: str) -> None:
        if told := self._session.call(finish.cancel, ref, reason):
            self._log.info("%s", told)
        self._session.call(finish.clean_up_after_cancel, ref)

    def _record(self, ref: RolloutRef) -> RolloutHistory:
        state = self._session.call(lookup.read_state, ref)
        return state.history if state else RolloutHistory()

    def _summary(self, ref: RolloutRef) -> DeploymentSummary:
        return self._session.call(lookup.summary_of, ref) or DeploymentSummary(ref.name, ref.namespace)
