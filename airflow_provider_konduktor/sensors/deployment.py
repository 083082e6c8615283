"""Wait for a Deployment's rollout, whoever started it."""

from datetime import timedelta
from typing import Any

from airflow.sdk import Context

from airflow_provider_konduktor.sensors.base import FollowingSensor


class DeploymentSensor(FollowingSensor):
    """Wait until every pod of a Deployment has its current template and is ready.

    The sensor fails if the rollout fails. It returns the same keys as `KonduktorServeOperator`, and changes
    nothing in the cluster. It uses a watch in poke mode and when deferred, so `poke_interval` matters only in
    reschedule mode.

    Args:
        name: The Deployment's name. If there is no such Deployment yet, the sensor waits for it. Templated.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The Deployment's namespace. Defaults to the connection's. Templated.
        deferrable: If true, wait in the triggerer. Defaults to Airflow's `[operators] default_deferrable`.
    """

    _kind = "Deployment"

    def _defer_unless_finished(self, context: Context, timeout: timedelta) -> None:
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
        from airflow_provider_konduktor._runtime.reporting import report_rollout

        return report_rollout(self.log, context, RolloutOutcome.from_json(event))
