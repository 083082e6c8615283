"""Wait for a Deployment's rollout in the triggerer."""

from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID
from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor._runtime.triggerer import rollout_trigger_run
from airflow_provider_konduktor.triggers.base import FollowingTrigger


class DeploymentTrigger(FollowingTrigger):
    """Wait for a Deployment's rollout, and fire once when it has succeeded or failed.

    The event has the keys of a Deployment's summary, `rollout`, and `failure`, which is None on success.

    Args:
        name: The Deployment's name.
        namespace: The Deployment's namespace. Defaults to the connection's.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        rollout: The id of a rollout that this provider started, which the trigger then promotes or rolls
            back. Without an id, the trigger changes nothing.
        owns_rollout: If true, stream a new pod's log, and roll back if a user ends or clears the task.
        until_gone: If true, only wait until a Deployment or a Service that is being deleted is gone.
        min_seconds: The shortest time from the trigger's start to its event.
    """

    _stored = ("rollout", "owns_rollout", "until_gone")
    _classpath = "airflow_provider_konduktor.triggers.deployment.DeploymentTrigger"

    def __init__(
        self,
        name: str,
        namespace: str | None = None,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        *,
        rollout: str | None = None,
        owns_rollout: bool = False,
        until_gone: bool = False,
        min_seconds: float = 0,
    ) -> None:
        super().__init__(name, namespace, konduktor_conn_id, min_seconds, owns_rollout)
        self.rollout = rollout
        self.owns_rollout = owns_rollout
        self.until_gone = until_gone
        self.subject += f"/{rollout}"

    def _new_run(self) -> rollout_trigger_run.RolloutTriggerRun:
        options = copy_options(rollout_trigger_run.RolloutTriggerOptions, self)
        return rollout_trigger_run.RolloutTriggerRun(options, self.task_instance, self.log)
