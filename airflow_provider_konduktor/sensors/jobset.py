"""Wait for a JobSet, whoever created it."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import Context

from airflow_provider_konduktor._runtime.arguments import LogRanks, check_log_ranks
from airflow_provider_konduktor.sensors.base import FollowingSensor


class JobSetSensor(FollowingSensor):
    """Wait until a JobSet completes.

    The sensor fails if the JobSet fails or is deleted, and it never stops the job. It returns the same keys
    as `KonduktorLaunchOperator`. It uses a watch in poke mode and when deferred, so `poke_interval` matters
    only in reschedule mode, where each poke prints the new log lines.

    Args:
        name: The JobSet's name. Templated.
        uid: The JobSet's UID. If given, the sensor fails when that JobSet is gone. Otherwise it waits for a
            JobSet with the name to appear. Templated.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The JobSet's namespace. Defaults to the connection's. Templated.
        log_ranks: The ranks whose logs to stream, or "all". Ranks are numbered in the order of the manifest.
        deferrable: If true, wait in the triggerer. Defaults to Airflow's `[operators] default_deferrable`.
    """

    template_fields: Sequence[str] = ("name", "uid", "namespace")
    _kind = "JobSet"

    def __init__(self, *, uid: str | None = None, log_ranks: LogRanks = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.uid = uid
        self.log_ranks = check_log_ranks(log_ranks)

    def _defer_unless_finished(self, context: Context, timeout: timedelta) -> None:
        from airflow_provider_konduktor.triggers.jobset import JobSetTrigger

        with self._poking(context) as poke:
            job = poke.unfinished_jobset(self.uid)
        if job:
            conn_id = self.konduktor_conn_id
            trigger = JobSetTrigger(job.name, job.namespace, conn_id, uid=job.uid, log_ranks=self.log_ranks)
            self._defer_to(trigger, context, timeout)

    def _follow(self, poke: Any) -> Any:
        return poke.follow_jobset(self.uid, self.log_ranks)

    def _report(self, context: Context, event: dict[str, Any], resumed: bool) -> dict[str, Any]:
        from airflow_provider_konduktor._core.jobs.status.outcome import Outcome
        from airflow_provider_konduktor._runtime.connection import places
        from airflow_provider_konduktor._runtime.connection.lost_result import with_result_from_bucket
        from airflow_provider_konduktor._runtime.reporting import publish, report_outcome

        outcome = Outcome.from_json(event)
        if outcome.result_is_lost:
            with self._task(context).clusters() as clusters:
                session = clusters.session(places.locate(clusters, places.JOBSET, outcome.job.ref).connection)
                outcome = with_result_from_bucket(session, outcome, self.log)
        summary = report_outcome(self.log, context, outcome, resumed)
        return publish(self.log, context, summary)
