"""A job, as the pages show it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.status.failure import diagnose, failed_ranks
from airflow_provider_konduktor._core.jobs.status.outcome import COMPLETED, DELETED, FAILED
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import PENDING, RUNNING, SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.wait_reasons import describe_wait
from airflow_provider_konduktor._core.jobs.watch.namespace_cache import Snapshot
from airflow_provider_konduktor._core.kube.error_redaction import redacted
from airflow_provider_konduktor._core.pods.wait_reasons import container_waits
from airflow_provider_konduktor._core.pods.warning_events import event_time
from airflow_provider_konduktor.links import base_path, task_path
from airflow_provider_konduktor.ui.targets import Place

QUEUED, STOPPING = "Queued", "Stopping"
STATES = (RUNNING, PENDING, QUEUED, SUSPENDED, STOPPING, FAILED, COMPLETED)
MAX_EVENTS = 100


@dataclass(frozen=True)
class Job:
    place: Place
    snapshot: Snapshot
    state: JobState
    origin: Mapping[str, str]

    @property
    def status(self) -> str:
        state = self.state
        if state.phase == SUSPENDED and (state.workload.active if state.workload else state.queue):
            return QUEUED
        return STOPPING if state.phase == DELETED else state.phase

    @property
    def why(self) -> str:
        """What it waits for, or what it failed of."""
        state = self.state
        if state.phase == FAILED:
            return diagnose(state, state.restarts, {}).summary.removeprefix(f"{state.ref.name} failed: ")
        causes = "" if state.is_over else describe_wait(state, time.time())
        return causes or ("Its pods are starting." if state.phase == PENDING else "")

    @property
    def task_url(self) -> str | None:
        ids = [self.origin.get(key, "") for key in ("dag-id", "run-id", "task-id")]
        return (
            base_path() + task_path(ids[0], ids[1], ids[2], self.origin.get("map-index"))
            if all(ids)
            else None
        )

    @property
    def names(self) -> list[str]:
        """What a filter looks through."""
        ref = self.state.ref
        return [ref.name, ref.namespace, self.place.conn_id, self.state.queue or "", *self.origin.values()]

    @property
    def order(self) -> tuple[bool, float, str]:
        return bool(self.state.ending), -self.state.created_at, self.state.ref.name

    @property
    def ranks(self) -> dict[int, Rank]:
        """The newest pod of each."""
        return dict(sorted({rank.number: rank for rank in self.state.ranks}.items()))

    @property
    def rank_to_read(self) -> int:
        failed = failed_ranks(self.state, self.state.restarts) if self.state.phase == FAILED else []
        return failed[0].pod.number if failed else min(self.ranks, default=0)

    @property
    def events(self) -> list[dict[str, object]] | None:
        """With the newest first. None if they cannot be read."""
        state, by_stem = self.state, self.snapshot.events
        if by_stem is None:
            return None
        name, workload = state.ref.name, state.workload and state.workload.item["metadata"]["name"]
        # Another job's name may begin with this one's, so its Jobs are named in full.
        found = [each for each in by_stem.get(name, ()) if each["involvedObject"].get("uid") == state.ref.uid]
        found += [
            each for stem in (*state.job_names, workload or "") if stem for each in by_stem.get(stem, ())
        ]
        latest = sorted(
            (each for each in found if event_time(each) >= state.created_at), key=event_time, reverse=True
        )
        return [
            {
                "at": event_time(each),
                "is_warning": each.get("type") == "Warning",
                "subject": f"{each['involvedObject'].get('kind')} {each['involvedObject'].get('name')}",
                "reason": each.get("reason", ""),
                "message": _message(each.get("reason", ""), each.get("message", ""), state),
            }
            for each in latest[:MAX_EVENTS]
        ]


def _message(reason: str, message: str, state: JobState) -> str:
    if "Hook" in reason or reason in ("Unhealthy", "ProbeWarning"):
        return "What it printed may hold a secret. `kubectl describe pod` shows it."
    return redacted(message, state.jobset)


def rank_status(rank: Rank) -> tuple[str, str]:
    """One of STATES, and more about it."""
    if rank.has_ended:
        ending, report = rank.main_terminated, rank.report
        code = report.exit if report else ending.get("exitCode")
        reason = ending.get("reason") or rank.item["status"].get("reason")
        more = [f"exit code {code}" if code else "", "" if reason in ("Completed", "Error") else reason]
        return FAILED if rank.phase == FAILED else COMPLETED, ", ".join(filter(None, more))
    if rank.leaving:
        return STOPPING, ""
    return rank.phase, ", ".join(reason for reason, _ in container_waits(rank))
