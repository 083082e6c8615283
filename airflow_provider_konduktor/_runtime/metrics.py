"""Report what a job used as Airflow metrics.

If we stop a job, the worker or trigger that stops it reports it. Otherwise its task does, when the job ends.
"""

from datetime import timedelta
from typing import Any

from airflow_provider_konduktor._airflow.task_context import stats
from airflow_provider_konduktor._core.jobs.status.outcome import JobSummary

STOPPED = "Stopped"


def emit_metrics(ti: Any, job: JobSummary, state: str) -> None:
    tags = {"dag_id": ti.dag_id, "task_id": ti.task_id, "state": state}
    stats.incr("konduktor.job.ended", tags=tags)
    stats.incr("konduktor.job.restarts", job.restarts, tags=tags)
    if job.gpu_seconds is not None:
        stats.incr("konduktor.job.gpu_seconds", round(job.gpu_seconds), tags=tags)
    for name, seconds in (("queued_duration", job.queued_seconds), ("run_duration", job.run_seconds)):
        if seconds is not None:
            stats.timing(f"konduktor.job.{name}", timedelta(seconds=seconds), tags=tags)
