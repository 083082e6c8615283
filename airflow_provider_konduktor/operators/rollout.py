"""This is the base class of the operators that roll out a version of a server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_provider_konduktor.operators.base import FollowingOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_konduktor._runtime.worker.rollout_run import PendingWait, RolloutRun


class RolloutOperator(FollowingOperator):
    """An operator that starts a rollout, and follows it on the worker or in the triggerer."""

    def _run(self, context: Context) -> RolloutRun:
        raise NotImplementedError

    def execute(self, context: Context) -> dict[str, Any]:
        with self._run(context) as run:
            return self._return_or_defer(context, run.deploy())

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        with self._run(context) as run:
            return self._return_or_defer(context, run.resume(event))

    def _after_failed_deferral(self, context: Context, error: Exception) -> dict[str, Any]:
        with self._run(context) as run:
            return run.recover_outcome(error)

    def _return_or_defer(self, context: Context, result: dict[str, Any] | PendingWait) -> dict[str, Any]:
        from airflow_provider_konduktor.triggers.deployment import DeploymentTrigger

        if isinstance(result, dict):
            return result
        trigger = DeploymentTrigger(
            result.ref.name,
            result.ref.namespace,
            result.connection or self.konduktor_conn_id,
            rollout=result.ref.rollout,
            owns_rollout=result.is_own,
            until_gone=result.ref.rollout is None,
        )
        return self._defer_to(trigger, context, self._time_left(context), result.position)
