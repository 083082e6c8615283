"""Run one try of a serve task: wait for other rollouts, start or adopt its own, and follow that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from airflow.sdk.exceptions import AirflowSkipException, TaskDeferred

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.plan.server import ServerPlan, rollout_id
from airflow_provider_konduktor._core.serving import finish, lookup
from airflow_provider_konduktor._core.serving.history import RolloutHistory, RolloutPolicy
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.only_if_better import validate_metadata
from airflow_provider_konduktor._core.serving.outcome import (
    NO_ROOM,
    DeploymentSummary,
    RolloutOutcome,
    RolloutRef,
)
from airflow_provider_konduktor._core.serving.preconditions import precheck
from airflow_provider_konduktor._core.serving.request import RolloutRequest, StartResult, StartStatus
from airflow_provider_konduktor._core.serving.start import start_rollout
from airflow_provider_konduktor._core.spec.loaded import LoadedTask
from airflow_provider_konduktor._runtime.launch.location_writer import LocationWriter
from airflow_provider_konduktor._runtime.launch.servers import choose_target
from airflow_provider_konduktor._runtime.prepare.build import objects_to_serve
from airflow_provider_konduktor._runtime.prepare.options import SpecOptions
from airflow_provider_konduktor._runtime.prepare.plan import origin_of, plan_run
from airflow_provider_konduktor._runtime.reporting import event_logger, report_rollout, server_summary
from airflow_provider_konduktor._runtime.submission_record import SubmissionRecord
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor._runtime.worker import stop_policy
from airflow_provider_konduktor._runtime.worker.task_run import TaskRun, deferral_error
from airflow_provider_konduktor.exceptions import KonduktorError


@dataclass(frozen=True)
class ServeOptions(SpecOptions):
    rollback: bool
    metadata: Any
    only_if_better: Mapping[str, str] | None
    take_over: bool


@dataclass(frozen=True)
class PendingWait:
    """A wait for a rollout that has not ended, which the operator hands to a trigger.

    The rollout is either the task's own, or that of another run.
    """

    ref: RolloutRef
    is_own: bool
    position: LogPosition
    connection: str | None


class RolloutRun(TaskRun):
    """One try of a task that rolls out a server."""

    _not_failures = (TaskDeferred, AirflowSkipException)

    def __init__(self, options: ServeOptions, task: TaskHandle) -> None:
        super().__init__(task)
        self._options = options

    @cached_property
    def _location_writer(self) -> LocationWriter:
        return LocationWriter(self._clusters, "Deployment", self._options.namespace, self._log)

    @property
    def _own_ref(self) -> RolloutRef | None:
        """Return the only rollout that this task instance can have started, wherever a try was cut off."""
        record = self._submission.record
        return RolloutRef(record.name, record.namespace, rollout_id(record.token)) if record else None

    def deploy(self, tried: Sequence[int] = ()) -> dict[str, Any] | PendingWait:
        """Return the task's value, or the wait that a trigger has to go on with.

        `tried` has the indexes of the entries of resources that have just got no nodes.
        """
        while not (ref := self._adopt()):
            address, request, result = self._start(tried)
            ref = request.ref
            self._task.link_to(self._clusters, address, "Deployment", ref.name, ref.namespace)
            if result.status is StartStatus.NO_BETTER:
                raise AirflowSkipException(result.note)
            if result.note:
                self._log.info("%s", result.note)
            for warning in result.warnings:
                self._log.warning("%s", warning)
            if result.status is StartStatus.UNCHANGED:
                return self._finish(RolloutOutcome(self._summary(ref)))
            if result.status is StartStatus.STARTED:
                self._log.info("Rolling out the Deployment %s/%s.", ref.namespace, ref.name)
                break
            other = self._wait(address, replace(ref, rollout=result.rollout), is_own=False)
            if isinstance(other, PendingWait):
                return other
            self._report_other_rollout(other)
        assert self._submission.record
        address = self._submission.record.connection
        self._task.link_to(self._clusters, address, "Deployment", ref.name, ref.namespace)
        self._fail_if_ended_from_outside()
        if self._options.wait_for_completion:
            outcome = self._wait(address, ref, is_own=True)
            return outcome if isinstance(outcome, PendingWait) else self._finish_or_fall_back(outcome)
        self._session.call(finish.converge_early, ref)
        new = self._history(ref).new
        summary = self._summary(ref)
        if new and new.id == ref.rollout:
            summary = replace(summary, metadata=new.metadata)
        return server_summary(summary)

    def resume(self, event: dict[str, Any]) -> dict[str, Any] | PendingWait:
        outcome = RolloutOutcome.from_json(event)
        if self._own_ref and outcome.rollout == self._own_ref.rollout:
            return self._finish_or_fall_back(outcome)
        self._report_other_rollout(outcome)
        record = self._submission.record
        return self.deploy(record.tried if record and record.reported else ())

    def _finish_or_fall_back(self, outcome: RolloutOutcome) -> dict[str, Any] | PendingWait:
        record, failure = self._submission.record, outcome.failure
        if failure and not failure.is_wait_error:
            self._update_location()
        if not (record and failure and failure.reason == NO_ROOM):
            return self._finish(outcome)
        self._log.info("%s", failure.summary)
        self._submission.save(replace(record, reported=True))
        return self.deploy(record.tried)

    def _update_location(self) -> None:
        """If the rollout is in another cluster, record in the task's own whether the server exists there."""
        if not ((record := self._submission.record) and record.connection):
            return
        if live := self._session.call(Client.find, "Deployment", record.namespace, record.name):
            self._location_writer.end(replace(record, uid=live["metadata"]["uid"]))
        else:
            self._location_writer.remove(record)

    def recover_outcome(self, error: Exception) -> dict[str, Any]:
        """Report a rollout that has succeeded although its deferral failed or timed out.

        If the rollout has not succeeded, raise the deferral's error.
        """
        ref = None if self._submission.was_cleared else self._own_ref
        result = self._history(ref).result_of(ref.rollout) if ref else None
        if ref and result and not result.failure:
            options = RolloutMonitorOptions(is_own=True, seconds=0)
            if outcome := self._session.follow_rollout(ref, options, lambda event: None):
                return self._finish(outcome)
        raise deferral_error(error, self._options.execution_timeout) from None

    def _abandon(self, error: BaseException) -> None:
        ref = self._own_ref
        if not (ref and (reason := stop_policy.reason_to_stop(error, self._context))):
            return
        try:
            self._clusters.ignore_sigterm()
            self._cancel(ref, reason)
        except KonduktorError as stop_error:  # The task must fail with the error that ended it.
            self._log.error("%s %s %s", ref.name, finish.NOT_ROLLED_BACK, stop_error)

    def _adopt(self) -> RolloutRef | None:
        """Return an earlier try's rollout, unless it failed or never started, or the task was cleared."""
        if not (ref := self._own_ref):
            return None
        history = self._history(ref)
        result = history.result_of(ref.rollout)
        is_in_progress = history.in_progress and history.in_progress.id == ref.rollout
        if self._submission.was_cleared:
            self._cancel(ref, task_state.CLEARED)
        elif is_in_progress or (result and not result.failure):
            self._log.info("Adopting the rollout of %s/%s, from an earlier try.", ref.namespace, ref.name)
            self._update_location()
            return ref
        return None

    def _start(self, tried: Sequence[int]) -> tuple[str | None, RolloutRequest, StartResult]:
        """Start a rollout if one may start, and return the address of its cluster too."""
        options, clusters, ti = self._options, self._clusters, self._context["ti"]
        plan = plan_run(options, self._context, clusters.settings(), self._log, clusters.find)
        assert isinstance(plan, ServerPlan)
        goals = options.only_if_better or {}
        metadata = validate_metadata(options.metadata, goals)
        target = choose_target(clusters, plan, options.namespace, tried, options.rollback, self._log)
        session, token, entries = clusters.session(target.connection), new_token(), target.entries
        plan = plan.with_installation(session.settings.installation())
        ref = RolloutRef(plan.name, session.namespace(options.namespace or plan.namespace), rollout_id(token))
        falls_back = target.falls_back and options.wait_for_completion
        policy = RolloutPolicy(
            timeout=options.startup_timeout,
            queue_timeout=entries.fallback_seconds
            if entries and falls_back
            else plan.layers.own.queue_timeout,
            rollback=options.rollback,
            take_over=options.take_over,
            by=f"{ti.dag_id}.{ti.task_id} in the run {ti.run_id}",
            falls_back=falls_back,
        )
        identity = plan.identity(token, ref.namespace, origin_of(self._context))
        is_task_file = isinstance(plan.loaded, LoadedTask)
        request = RolloutRequest(ref, identity, policy, metadata, goals, keeps_selector=is_task_file)
        earlier = self._own_ref and (self._session, self._own_ref)
        result = session.call(precheck, request)
        if result and result.status is StartStatus.BLOCKED:
            return target.connection, request, result
        if not result:
            desired = objects_to_serve(session, plan, identity, options.storage_conn_id, self._log, entries)
            record = SubmissionRecord(
                token, ref.name, ref.namespace, ti.max_tries, connection=target.connection
            )
            self._submission.save(replace(record, tried=[*tried, entries.current] if entries else []))
            if target.connection and not session.call(Client.find, "Deployment", ref.namespace, ref.name):
                self._location_writer.begin(record)
            result = session.call(start_rollout, request, desired)
            self._update_location()
        if earlier:  # Until this point, a request of the earlier try could still have taken effect.
            earlier[0].call(finish.delete_unused_objects, earlier[1])
        return target.connection, request, result

    def _wait(self, address: str | None, ref: RolloutRef, is_own: bool) -> RolloutOutcome | PendingWait:
        """Follow a rollout to its end.

        A deferrable task checks it only once, and returns a `PendingWait` if it has not ended.
        """
        position = LogPosition()
        seconds = 0 if self._options.deferrable else None
        options = RolloutMonitorOptions(is_own, until_gone=ref.rollout is None, seconds=seconds)
        outcome = self._clusters.session(address).follow_rollout(
            ref, options, event_logger(self._log, position)
        )
        return outcome or PendingWait(ref, is_own, position, address)

    def _report_other_rollout(self, outcome: RolloutOutcome) -> None:
        failure = outcome.failure
        if failure and failure.is_wait_error:
            raise failure.error()
        if outcome.rollout:
            self._log.info("That rollout has ended. %s", failure.summary if failure else "It serves.")

    def _finish(self, outcome: RolloutOutcome) -> dict[str, Any]:
        self._has_ended = not (outcome.failure and outcome.failure.is_wait_error)
        return report_rollout(self._log, self._context, outcome)

    def _cancel(self, ref: RolloutRef, reason: str) -> None:
        if message := self._session.call(finish.cancel, ref, reason):
            self._log.info("%s", message)
        self._session.call(finish.clean_up_after_cancel, ref)
        self._update_location()

    def _history(self, ref: RolloutRef) -> RolloutHistory:
        state = self._session.call(lookup.read_state, ref)
        return state.history if state else RolloutHistory()

    def _summary(self, ref: RolloutRef) -> DeploymentSummary:
        return self._session.call(lookup.read_summary, ref) or DeploymentSummary(ref.name, ref.namespace)
