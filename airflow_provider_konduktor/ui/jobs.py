"""Present a job for the pages' templates."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from airflow_provider_konduktor._core.jobs.status import usage
from airflow_provider_konduktor._core.jobs.status.failure import diagnose, failed_ranks
from airflow_provider_konduktor._core.jobs.status.outcome import COMPLETED, DELETED, FAILED, JobSummary
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import PENDING, RUNNING, SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.wait_reasons import describe_wait
from airflow_provider_konduktor._core.jobs.watch.namespace_cache import Snapshot
from airflow_provider_konduktor._core.kube.error_redaction import redacted
from airflow_provider_konduktor._core.pods.wait_reasons import container_waits
from airflow_provider_konduktor._core.pods.warning_events import event_time
from airflow_provider_konduktor.links import base_path, task_path
from airflow_provider_konduktor.ui.targets import Target

QUEUED, STOPPING = "Queued", "Stopping"
STATES = (RUNNING, PENDING, QUEUED, SUSPENDED, STOPPING, FAILED, COMPLETED)
MAX_EVENTS = 100


@dataclass(frozen=True)
class Job:
    target: Target
    snapshot: Snapshot
    state: JobState
    origin: Mapping[str, str]

    @property
    def status(self) -> str:
        state = self.state
        if state.phase == SUSPENDED and (state.workload.active if state.workload else state.queue):
            return QUEUED
        return STOPPING if state.phase == DELETED else state.phase

    @cached_property
    def summary(self) -> JobSummary:
        return usage.summarize(self.state, time.time())

    @property
    def gpus(self) -> int:
        return usage.gpus(self.state)

    @property
    def why(self) -> str:
        """Return what the job is waiting for, or why it failed."""
        state = self.state
        if state.phase == FAILED:
            return diagnose(state, state.restarts, {}).summary.removeprefix(f"{state.ref.name} failed: ")
        causes = "" if state.is_over else describe_wait(state, time.time())
        return causes or ("Its pods are starting." if state.phase == PENDING else "")

    @property
    def task_url(self) -> str | None:
        dag_id, run_id, task_id = (self.origin.get(key) for key in ("dag-id", "run-id", "task-id"))
        if not (dag_id and run_id and task_id):
            return None
        return base_path() + task_path(dag_id, run_id, task_id, self.origin.get("map-index"))

    @property
    def names(self) -> list[str]:
        """Return the names that the page's filter searches."""
        ref = self.state.ref
        return [ref.name, ref.namespace, self.target.conn_id, self.state.queue or "", *self.origin.values()]

    @property
    def order(self) -> tuple[bool, float, str]:
        return bool(self.state.end_condition), -self.state.launched_at, self.state.ref.name

    @property
    def ranks(self) -> dict[int, Rank]:
        """Return the newest pod of each rank, by rank number."""
        return dict(sorted({rank.number: rank for rank in self.state.ranks}.items()))

    @property
    def default_rank(self) -> int:
        failed = failed_ranks(self.state, self.state.restarts) if self.state.phase == FAILED else []
        return failed[0].pod.number if failed else min(self.ranks, default=0)

    @property
    def events(self) -> list[dict[str, object]] | None:
        """Return the job's Events, newest first, or None if they cannot be read."""
        state, by_prefix = self.state, self.snapshot.events
        if by_prefix is None:
            return None
        own = by_prefix.get(state.ref.name, ())
        found = [event for event in own if event["involvedObject"].get("uid") == state.jobset_uid]
        # Another JobSet's name may begin with this one's, so look up the full name of each of its Jobs.
        workload = state.workload.item["metadata"]["name"] if state.workload else ""
        for name in filter(None, (*state.job_names, workload)):
            found += by_prefix.get(name, ())
        current = (event for event in found if event_time(event) >= state.created_at)
        return [
            {
                "at": event_time(event),
                "is_warning": event.get("type") == "Warning",
                "subject": f"{event['involvedObject'].get('kind')} {event['involvedObject'].get('name')}",
                "reason": event.get("reason", ""),
                "message": _message(event.get("reason", ""), event.get("message", ""), state),
            }
            for event in sorted(current, key=event_time, reverse=True)[:MAX_EVENTS]
        ]


def _message(reason: str, message: str, state: JobState) -> str:
    if "Hook" in reason or reason in ("Unhealthy", "ProbeWarning"):
        return "What it printed may hold a secret. `kubectl describe pod` shows it."
    return redacted(message, state.jobset)


def rank_status(rank: Rank) -> tuple[str, str]:
    """Return a rank's status, which is one of STATES, and any details about it."""
    if rank.has_ended:
        terminated, report = rank.main_terminated, rank.report
        code = report.exit if report else terminated.get("exitCode")
        reason = terminated.get("reason") or rank.item["status"].get("reason")
        details = [f"exit code {code}" if code else "", "" if reason in ("Completed", "Error") else reason]
        return FAILED if rank.phase == FAILED else COMPLETED, ", ".join(filter(None, details))
    if rank.is_deleted:
        return STOPPING, ""
    return rank.phase, ", ".join(reason for reason, _ in container_waits(rank))
