"""Wait for any Deployment's rollout, ours or not."""

from collections.abc import Sequence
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

    template_fields: Sequence[str] = ("name", "namespace")
    _kind = "Deployment"

    def _trigger_unless_over(self, context: Context) -> Any:
        from airflow_provider_konduktor._runtime.worker import sensor_poke

        return sensor_poke.deployment_trigger(self, context)

    def _look(self, context: Context) -> dict[str, Any] | None:
        from airflow_provider_konduktor._runtime.worker import sensor_poke

        ending = sensor_poke.at_deployment(self, context)
        return ending.to_json() if ending else None

    def _report(self, context: Context, event: dict[str, Any], resumed: bool) -> dict[str, Any]:
        from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome
        from airflow_provider_konduktor._runtime.reporting import conclude_rollout

        return conclude_rollout(self.log, context, RolloutOutcome.from_json(event))
