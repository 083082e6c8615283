"""Run one try of `KonduktorPromoteOperator` or `KonduktorRollbackOperator`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.serving import canary, rollback
from airflow_provider_konduktor._core.serving.history import RolloutPolicy
from airflow_provider_konduktor._core.serving.outcome import RolloutFailure, RolloutRef
from airflow_provider_konduktor._runtime.arguments import check_name, check_revision
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.reporting import push_and_raise
from airflow_provider_konduktor._runtime.submission_record import SubmissionRecord
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor._runtime.worker.rollout_run import Attempt, RolloutRun
from airflow_provider_konduktor.exceptions import RolloutFailed


@dataclass(frozen=True)
class ReleaseOptions:
    """The arguments that both operators take.

    Attributes:
        follows_serve_task: Whether a `KonduktorServeOperator` is upstream of the task.
    """

    name: Any
    namespace: str | None
    deferrable: bool
    startup_timeout: float | None
    execution_timeout: timedelta | None
    follows_serve_task: bool


@dataclass(frozen=True)
class PromoteOptions(ReleaseOptions):
    canary: str | None
    names_canary: bool
    watch_seconds: int


@dataclass(frozen=True)
class RollbackOptions(ReleaseOptions):
    to: Any
    canary_only: bool


class _ReleaseRun(RolloutRun):
    def _record_new_rollout(self, options: ReleaseOptions) -> tuple[str | None, RolloutRef, str]:
        """Save a record for the server's next rollout, and return its cluster, the server and the token."""
        name = check_name(options.name, "Deployment")
        ref = JobRef(name, self._clusters.session().namespace(options.namespace))
        place, token = places.locate(self._clusters, places.DEPLOYMENT, ref), new_token()
        max_tries = self._context["ti"].max_tries
        self._submission.save(
            SubmissionRecord(token, name, place.ref.namespace, max_tries, connection=place.connection)
        )
        return place.connection, place.rollout_ref, token


class PromoteRun(_ReleaseRun):
    def __init__(self, options: PromoteOptions, task: TaskHandle) -> None:
        super().__init__(options, task)
        self._options = options

    def _start(self, tried: Sequence[int]) -> Attempt:
        options = self._options
        address, server, token = self._record_new_rollout(options)
        policy = RolloutPolicy(
            timeout=options.startup_timeout, by=self._by, watch_seconds=options.watch_seconds
        )
        # A template renders the None of a run that needed no canary as text.
        named = None if str(options.canary) == "None" else str(options.canary)
        wanted = named or (self._dag_run if options.follows_serve_task else None)
        if options.names_canary and not wanted:
            return Attempt(address, server, self._session.call(canary.promote_none, server))
        try:
            return Attempt(
                address, server, self._session.call(canary.start_promotion, server, token, policy, wanted)
            )
        except RolloutFailed as error:
            push_and_raise(
                self._context, {"failure": asdict(RolloutFailure(error.summary, error.reason))}, error
            )


class RollbackRun(_ReleaseRun):
    def __init__(self, options: RollbackOptions, task: TaskHandle) -> None:
        super().__init__(options, task)
        self._options = options

    def _start(self, tried: Sequence[int]) -> Attempt:
        options = self._options
        to = check_revision(options.to)
        address, server, token = self._record_new_rollout(options)
        scope = rollback.Scope(
            self._by, self._dag_run if options.follows_serve_task else None, options.canary_only
        )
        choice = self._session.call(rollback.choose, server, scope) if to is None else None
        if scope.run and not (choice or scope.canary_only) and to is None:
            self._log.warning(
                "The latest release of %s is not from this DAG run, and a task downstream of a serve task "
                "undoes no other. To go back all the same, pass to=.",
                server.name,
            )
        policy = RolloutPolicy(timeout=options.startup_timeout, by=self._by)
        result = self._session.call(rollback.start_rollback, server, token, policy, choice, to)
        return Attempt(address, server, result)
