"""Run a `JobSetTrigger` in the triggerer."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace

from airflow_provider_konduktor._core.errors import wait_error_name
from airflow_provider_konduktor._core.jobs.actions import lookup, stop
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts
from airflow_provider_konduktor._core.jobs.status.fallback import has_its_nodes
from airflow_provider_konduktor._core.jobs.status.outcome import (
    FINAL_STATES,
    UNKNOWN,
    Failure,
    JobRef,
    JobSummary,
    Outcome,
)
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitor, JobMonitorOptions
from airflow_provider_konduktor._core.kube import locations
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.arguments import LogRanks, chosen_ranks
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.metrics import STOPPED, emit_metrics
from airflow_provider_konduktor._runtime.triggerer.saved_position import SavedPosition
from airflow_provider_konduktor._runtime.triggerer.trigger_run import TriggerOptions, TriggerRun
from airflow_provider_konduktor.exceptions import KonduktorError


@dataclass(frozen=True)
class JobTriggerOptions(TriggerOptions):
    uid: str | None
    log_ranks: LogRanks
    queue_timeout: float | None
    startup_timeout: float | None
    task_connection: dict[str, str | None] | None
    until_scheduled: bool


class JobTriggerRun(TriggerRun[Outcome]):
    _options: JobTriggerOptions
    _kind = places.JOBSET
    _stop_failure_hint = "may still run. KonduktorCleanupOperator would stop it."

    async def _follow(self, saved: SavedPosition) -> Outcome:
        outcome = saved.outcome or await super()._follow(saved)
        if self._options.owns and outcome.gave_up:
            # Stop the job here, since a paused DAG or a full pool can keep the task from resuming for hours.
            await saved.save_outcome(outcome)
            last_lines = await self._try_to_stop(outcome.reason_to_stop)
            return replace(outcome, last_lines=outcome.last_lines | last_lines)
        if not (outcome.failure or outcome.job.state in FINAL_STATES):
            await self._leave_for_next_try()
        if outcome.request:
            return replace(outcome, request=outcome.request | {"position": saved.position.to_json()})
        return outcome

    def _task_defers_again(self, outcome: Outcome) -> bool:
        return bool(outcome.request)

    def _uid(self, position: LogPosition) -> str | None:
        return self._options.uid or position.progress.uid

    def _monitor(self, cluster: Cluster, place: places.Place, position: LogPosition) -> JobMonitor:
        options = self._options
        ranks = chosen_ranks(options.log_ranks)
        timeouts = Timeouts(options.queue_timeout, options.startup_timeout)
        monitor_options = JobMonitorOptions(
            ranks,
            timeouts,
            position=position,
            owns=options.owns,
            recovers=True,
            is_launcher=bool(options.task_connection),
            until=has_its_nodes if options.until_scheduled else None,
        )
        return JobMonitor(cluster, place.ref, monitor_options)

    def _outcome_of_error(self, error: KonduktorError) -> Outcome:
        job = JobSummary(self._options.name, self._options.namespace or "", self._options.uid, UNKNOWN)
        return Outcome(job, Failure(wait_error_name(error), str(error)))

    async def _stop(self, cluster: Cluster, namespace: str, reason: str) -> dict[str, list[str]]:
        ref = JobRef(self._options.name, namespace, self._options.uid)
        stopped = await stop.delete_unless_over(cluster, ref, await lookup.find_jobset(cluster, ref))
        if not stopped:
            return {}
        self._log.info("Stopped %s, because %s.", ref.name, reason)
        if self._ti:
            emit_metrics(self._ti, await stop.read_usage(cluster, stopped), STOPPED)
        await self._delete_location()
        streamed = chosen_ranks(self._options.log_ranks)
        return await lookup.unstreamed_last_lines(cluster, stopped, streamed)

    async def _delete_location(self) -> None:
        """Delete the record of where a stopped job was. `KonduktorCleanupOperator` deletes the rest."""
        task_connection, own = self._options.task_connection, self._options.konduktor_conn_id
        if not task_connection or task_connection["connection"] == own or self._settings[own].log_store:
            return
        with suppress(KonduktorError, TimeoutError):
            async with (
                asyncio.timeout(timings.location_write_timeout),
                self._connect(task_connection["connection"]) as (cluster, settings),
            ):
                namespace = await settings.namespace_for(cluster, task_connection["namespace"])
                await locations.delete(cluster, namespace, places.JOBSET, self._options.name)
