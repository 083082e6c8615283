"""Wait for any JobSet, ours or not."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import Context

from airflow_provider_konduktor._runtime.arguments import LogRanks, check_log_ranks
from airflow_provider_konduktor.sensors.base import FollowingSensor


class JobSetSensor(FollowingSensor):
    """Succeeds when the JobSet completes, and fails when it fails or is deleted. It stops nothing.

    It returns what `KonduktorLaunchOperator` does. In poke mode and when deferred it watches, so
    `poke_interval` matters only in reschedule mode, where each poke prints the lines that are new.

    Args:
        name: The JobSet's name. Templated.
        uid: Wait for that very JobSet, and fail if it is gone. Without it, wait for one to appear. Templated.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
        log_ranks: The ranks whose logs to stream, or "all". Ranks follow the order of the manifest.
        deferrable: Wait in the triggerer. By default, Airflow's `[operators] default_deferrable`.
    """

    template_fields: Sequence[str] = ("name", "uid", "namespace")
    _kind = "JobSet"

    def __init__(self, *, uid: str | None = None, log_ranks: LogRanks = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.uid = uid
        self.log_ranks = check_log_ranks(log_ranks)

    def _defer_unless_over(self, context: Context, timeout: timedelta) -> None:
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
        from airflow_provider_konduktor._runtime.reporting import conclude, publish

        return publish(self.log, context, conclude(self.log, context, Outcome.from_json(event), resumed))
