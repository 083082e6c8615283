"""What a job cost, as Airflow's metrics. Whoever stops a job reports it, or else its task does."""

from datetime import timedelta
from typing import Any

from airflow_provider_konduktor._airflow.task_context import stats
from airflow_provider_konduktor._core.jobs.status.outcome import JobSummary

STOPPED = "Stopped"


def report_job(ti: Any, job: JobSummary, state: str) -> None:
    tags = {"dag_id": ti.dag_id, "task_id": ti.task_id, "state": state}
    stats.incr("konduktor.job.ended", tags=tags)
    stats.incr("konduktor.job.restarts", job.restarts, tags=tags)
    if job.gpu_seconds is not None:
        stats.incr("konduktor.job.gpu_seconds", round(job.gpu_seconds), tags=tags)
    for name, seconds in (("queued_duration", job.queued_seconds), ("run_duration", job.run_seconds)):
        if seconds is not None:
            stats.timing(f"konduktor.job.{name}", timedelta(seconds=seconds), tags=tags)
