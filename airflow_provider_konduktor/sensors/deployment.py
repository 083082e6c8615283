"""Wait for any Deployment's rollout, ours or not."""

from datetime import timedelta
from typing import Any

from airflow.sdk import Context

from airflow_provider_konduktor.sensors.base import FollowingSensor


class DeploymentSensor(FollowingSensor):
    """Succeeds when all pods are of the present template and ready, and fails when the rollout does.

    It returns what `KonduktorServeOperator` does, and changes nothing. In poke mode and when deferred it
    watches, so `poke_interval` matters only in reschedule mode.

    Args:
        name: The Deployment's name. It waits for one to appear. Templated.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
        deferrable: Wait in the triggerer. By default, Airflow's `[operators] default_deferrable`.
    """

    _kind = "Deployment"

    def _defer_unless_over(self, context: Context, timeout: timedelta) -> None:
        from airflow_provider_konduktor.triggers.deployment import DeploymentTrigger

        with self._poking(context) as poke:
            outcome = poke.follow_deployment(once=True)
        if not outcome:
            trigger = DeploymentTrigger(self.name, poke.namespace, self.konduktor_conn_id)
            # The position names the rollout, so a trigger that starts after a rollback still reports it.
            self._defer_to(trigger, context, timeout, poke.position)

    def _follow(self, poke: Any) -> Any:
        return poke.follow_deployment()

    def _report(self, context: Context, event: dict[str, Any], resumed: bool) -> dict[str, Any]:
        from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome
        from airflow_provider_konduktor._runtime.reporting import conclude_rollout

        return conclude_rollout(self.log, context, RolloutOutcome.from_json(event))
