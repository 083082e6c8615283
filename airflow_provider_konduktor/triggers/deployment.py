"""Wait for a Deployment's rollout in the triggerer."""

from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID
from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor._runtime.triggerer.rollout_trigger_run import (
    RolloutTriggerOptions,
    RolloutTriggerRun,
)
from airflow_provider_konduktor.triggers.base import FollowingTrigger


class DeploymentTrigger(FollowingTrigger):
    """Fires once, when a Deployment has rolled out or failed to.

    The event has the keys of a Deployment's summary, `rollout`, and `failure`, which is None on success.

    Args:
        name: The Deployment's name.
        namespace: By default the connection's.
        konduktor_conn_id: As for `KonduktorHook`.
        rollout: The id of one of ours, which is then kept or rolled back. Without it, nothing is changed.
        owns_rollout: Stream a new pod's log, and roll back if a person ends or clears the deferred task.
        until_gone: Wait only for a Deployment or its Service, which is being deleted, to go.
        min_seconds: Fire no sooner than this after starting.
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

    def _new_run(self) -> RolloutTriggerRun:
        return RolloutTriggerRun(copy_options(RolloutTriggerOptions, self), self.task_instance, self.log)
