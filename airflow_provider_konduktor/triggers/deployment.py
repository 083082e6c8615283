"""Wait for a Deployment's rollout in the triggerer."""

from typing import Any

from airflow_provider_konduktor._core.errors import wait_error_name
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.serving import finish
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitor, RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.outcome import (
    DeploymentSummary,
    RolloutFailure,
    RolloutOutcome,
    RolloutRef,
)
from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID
from airflow_provider_konduktor._runtime.triggerer.saved_position import SavedPosition
from airflow_provider_konduktor.exceptions import KonduktorError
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
    _if_not_stopped = "was not rolled back, or not in full. The next run to deploy it will see to that."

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
        self._subject += f"/{rollout}"

    def go_on_from(self, position: LogPosition, ti: Any) -> None:
        """On the worker that defers, which has had a first look."""
        saved = self._bookmark(ti)
        saved.position = position
        saved.open_wait()

    async def _see_it_through(self, saved: SavedPosition) -> RolloutOutcome:
        await saved.claim(opened=self._owns)
        how = RolloutMonitorOptions(self.owns_rollout, self.until_gone, position=saved.position)
        try:
            async with self._connect() as (cluster, namespace):
                ref = RolloutRef(self.name, namespace, self.rollout)
                ending = await self._show(RolloutMonitor(cluster, ref, how).events(), RolloutOutcome, saved)
        except KonduktorError as error:
            # As an event, so that the task raises the same error as it would without deferring.
            await saved.end_wait()
            unknown = DeploymentSummary(self.name, self.namespace or "")
            return RolloutOutcome(unknown, self.rollout, RolloutFailure(str(error), wait_error_name(error)))
        await saved.close(save=True)
        return ending

    async def _stop(self, reason: str) -> dict[str, list[str]]:
        async with self._connect() as (cluster, namespace):
            ref = RolloutRef(self.name, namespace, self.rollout)
            if told := await finish.cancel(cluster, ref, reason):
                self.log.info("%s", told)
            await finish.clean_up_after_cancel(cluster, ref)
        return {}
