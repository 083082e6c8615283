"""Run one try of a task that rolls out a server: wait for others, start or adopt a rollout, and follow it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from airflow.sdk.exceptions import AirflowSkipException, TaskDeferred

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.plan.server import rollout_id
from airflow_provider_konduktor._core.serving import finish, lookup
from airflow_provider_konduktor._core.serving.history import DagRun
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutOutcome, RolloutRef
from airflow_provider_konduktor._core.serving.request import StartResult, StartStatus
from airflow_provider_konduktor._runtime.reporting import event_logger, report_rollout, server_summary
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor._runtime.worker import stop_policy
from airflow_provider_konduktor._runtime.worker.task_run import TaskRun, deferral_error
from airflow_provider_konduktor.exceptions import KonduktorError


class WaitOptions(Protocol):
    @property
    def deferrable(self) -> bool: ...

    @property
    def execution_timeout(self) -> timedelta | None: ...


@dataclass(frozen=True)
class PendingWait:
    """A wait for a rollout that has not ended, which the operator hands to a trigger.

    The rollout is either the task's own, or that of another run.
    """

    ref: RolloutRef
    is_own: bool
    position: LogPosition
    connection: str | None


@dataclass(frozen=True)
class Attempt:
    """The result of trying to start a rollout of `server` in the cluster that `connection` names."""

    connection: str | None
    server: RolloutRef
    result: StartResult


class RolloutRun(TaskRun):
    """One try of a task that rolls out a server. A subclass says what to roll out."""

    _not_failures = (TaskDeferred, AirflowSkipException)

    def __init__(self, options: WaitOptions, task: TaskHandle) -> None:
        super().__init__(task)
        self._wait_options = options

    @abstractmethod
    def _start(self, tried: Sequence[int]) -> Attempt:
        """Start a rollout if one may start. The submission record has to be saved first."""

    @property
    def _own_ref(self) -> RolloutRef | None:
        """Return the only rollout that this task instance can have started, wherever a try was cut off."""
        record = self._submission.record
        return RolloutRef(record.name, record.namespace, rollout_id(record.token)) if record else None

    @property
    def _dag_run(self) -> DagRun:
        ti = self._context["ti"]
        return DagRun(dag_id=ti.dag_id, run_id=ti.run_id)

    @property
    def _by(self) -> str:
        ti = self._context["ti"]
        index = "" if ti.map_index in (None, -1) else f"[{ti.map_index}]"
        return f"{ti.dag_id}.{ti.task_id}{index} in the run {ti.run_id}"

    def deploy(self, tried: Sequence[int] = ()) -> dict[str, Any] | PendingWait:
        """Return the task's value, or the wait that a trigger has to go on with.

        `tried` has the indexes of the entries of resources that have just got no nodes.
        """
        while not self._adopt():
            earlier = self._own_ref and (self._session, self._own_ref)
            attempt = self._start(tried)
            address, server, result = attempt.connection, attempt.server, attempt.result
            if earlier and (earlier[1] != self._own_ref or not result.wait_for):
                # Until this point, a request of the earlier try could still have taken effect.
                earlier[0].call(finish.delete_unused_objects, earlier[1])
            self._task.link_to(self._clusters, address, "Deployment", server.name, server.namespace)
            if result.status is StartStatus.SKIPPED:
                raise AirflowSkipException(result.note)
            if result.note:
                self._log.info("%s", result.note)
            for warning in result.warnings:
                self._log.warning("%s", warning)
            if result.status is StartStatus.UNCHANGED:
                summary = self._clusters.session(address).call(lookup.read_summary, server)
                return self._finish(RolloutOutcome(summary)) if summary else server_summary(_absent(server))
            if not result.wait_for:
                assert self._own_ref
                self._log.info("Rolling out the Deployment %s/%s.", server.namespace, self._own_ref.name)
                break
            other = self._wait(address, result.wait_for, is_own=False)
            if isinstance(other, PendingWait):
                return other
            self._report_other_rollout(other)
        ref, record = self._own_ref, self._submission.record
        assert ref
        assert record
        self._task.link_to(self._clusters, record.connection, "Deployment", ref.name, ref.namespace)
        self._fail_if_ended_from_outside()
        return self._follow(record.connection, ref)

    def _follow(self, address: str | None, ref: RolloutRef) -> dict[str, Any] | PendingWait:
        outcome = self._wait(address, ref, is_own=True)
        if not isinstance(outcome, PendingWait):
            return self._conclude(outcome)
        # A person may have ended the task during the seconds that `_wait` took.
        self._fail_if_ended_from_outside()
        return outcome

    def resume(self, event: dict[str, Any]) -> dict[str, Any] | PendingWait:
        outcome = RolloutOutcome.from_json(event)
        if self._own_ref and outcome.rollout == self._own_ref.rollout:
            return self._conclude(outcome)
        self._report_other_rollout(outcome)
        record = self._submission.record
        return self.deploy(record.tried if record and record.reported else ())

    def _conclude(self, outcome: RolloutOutcome) -> dict[str, Any] | PendingWait:
        """Act on the end of the task's own rollout."""
        return self._finish(outcome)

    def _update_location(self) -> None:
        """Record where the server is. Only a task that can create or remove it has to."""

    def recover_outcome(self, error: Exception) -> dict[str, Any]:
        """Report a rollout that has succeeded although its deferral failed or timed out.

        If the rollout has not succeeded, raise the deferral's error.
        """
        ref = None if self._submission.was_cleared else self._own_ref
        result = self._session.call(lookup.read_history, ref).result_of(ref.rollout) if ref else None
        if ref and result and not result.failure:
            options = RolloutMonitorOptions(is_own=True, seconds=0)
            if outcome := self._session.follow_rollout(ref, options, lambda event: None):
                return self._finish(outcome)
        raise deferral_error(error, self._wait_options.execution_timeout) from None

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
        history = self._session.call(lookup.read_history, ref)
        result = history.result_of(ref.rollout)
        is_in_progress = history.in_progress and history.in_progress.id == ref.rollout
        if self._submission.was_cleared:
            self._cancel(ref, task_state.CLEARED)
        elif is_in_progress or (result and not result.failure):
            self._log.info("Adopting the rollout of %s/%s, from an earlier try.", ref.namespace, ref.name)
            self._update_location()
            return ref
        return None

    def _wait(self, address: str | None, ref: RolloutRef, is_own: bool) -> RolloutOutcome | PendingWait:
        """Follow a rollout to its end.

        A deferrable task checks it only once, and returns a `PendingWait` if it has not ended.
        """
        position = LogPosition()
        seconds = 0 if self._wait_options.deferrable else None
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


def _absent(server: RolloutRef) -> DeploymentSummary:
    return DeploymentSummary(server.name, server.namespace)
