"""Run a `DeploymentTrigger` in the triggerer."""

from dataclasses import dataclass

from airflow_provider_konduktor._core.errors import wait_error_name
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.serving import finish, outcome
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitor, RolloutMonitorOptions
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.triggerer.trigger_run import TriggerOptions, TriggerRun
from airflow_provider_konduktor.exceptions import KonduktorError


@dataclass(frozen=True)
class RolloutTriggerOptions(TriggerOptions):
    rollout: str | None
    until_gone: bool


class RolloutTriggerRun(TriggerRun[outcome.RolloutOutcome]):
    _options: RolloutTriggerOptions
    _kind = places.DEPLOYMENT
    _stop_failure_hint = finish.NOT_ROLLED_BACK

    def _monitor(self, cluster: Cluster, place: places.Place, position: LogPosition) -> RolloutMonitor:
        owns, until_gone = self._options.owns, self._options.until_gone
        options = RolloutMonitorOptions(owns, until_gone, position=position, known_location=place.location)
        return RolloutMonitor(cluster, self._ref(place.ref.namespace), options)

    def _task_defers_again(self, ended: outcome.RolloutOutcome) -> bool:
        has_waited_for_another_run = not (self._options.owns or self._may_be_elsewhere)
        return has_waited_for_another_run or bool(ended.failure and ended.failure.reason == outcome.NO_ROOM)

    @property
    def _may_be_elsewhere(self) -> bool:
        return not (self._options.rollout or self._options.until_gone)

    def _outcome_of_error(self, error: KonduktorError) -> outcome.RolloutOutcome:
        unknown = outcome.DeploymentSummary(self._options.name, self._options.namespace or "")
        failure = outcome.RolloutFailure(str(error), wait_error_name(error))
        return outcome.RolloutOutcome(unknown, self._options.rollout, failure)

    async def _stop(self, cluster: Cluster, namespace: str, reason: str) -> dict[str, list[str]]:
        if message := await finish.cancel(cluster, self._ref(namespace), reason):
            self._log.info("%s", message)
        await finish.clean_up_after_cancel(cluster, self._ref(namespace))
        return {}

    def _ref(self, namespace: str) -> outcome.RolloutRef:
        return outcome.RolloutRef(self._options.name, namespace, self._options.rollout)
