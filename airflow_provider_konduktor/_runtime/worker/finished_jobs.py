"""In a task: the jobs whose ends started its run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset

from airflow_provider_konduktor._airflow.assets import AssetStateStoreAccessor, InletEventsAccessor

if TYPE_CHECKING:
    from airflow.sdk import Context

Job = dict[str, Any]
# Well over the batch that a triggerer may repeat.
EARLIER_EVENTS = 200
LATER_EVENTS = 500


def finished_jobs(context: Context) -> list[Job]:
    """The jobs of the asset events that started this run, each once. See docs/assets.md.

    Airflow may start one run for several events. A job that another run has had is left out.
    """
    found: dict[str, Job] = {}
    for asset, own in context["triggering_asset_events"].items():
        events = sorted(own, key=lambda event: event.timestamp)
        if not (isinstance(asset, Asset) and any(map(_job_in, events))):
            continue
        first, jobs = events[0].timestamp, _by_uid(events)
        history = (
            InletEventsAccessor(asset.name).before(first.isoformat()).ascending(False).limit(EARLIER_EVENTS)
        )
        repeats = _by_uid(each for each in history if each.timestamp < first)
        if context["dag"].max_active_runs == 1:
            jobs = _with_those_left_behind(context, asset.name, events[-1].timestamp, jobs)
        found |= {uid: job for uid, job in jobs.items() if uid not in repeats}
    return list(found.values())


def _with_those_left_behind(context: Context, asset: str, last: Any, jobs: dict[str, Job]) -> dict[str, Job]:
    """Of the events that come while a run waits its turn, Airflow 3.3 gives it only the first.

    The rest go to the run after, which only another event starts. So this run takes them, and notes that for
    that one. The store has no lock, and so this is only for runs that never overlap.
    """
    run, store = context["dag_run"], AssetStateStoreAccessor(name=asset)
    taken: Any = store.get(key := f"konduktor.taken.{run.dag_id}") or {}
    later = list(InletEventsAccessor(asset).after(last.isoformat()).limit(LATER_EVENTS))
    waiting = _by_uid(
        each for each in later if not each.created_dagruns and each.timestamp <= (run.start_date or last)
    )
    if new := waiting.keys() - taken.keys() - jobs.keys():
        # Airflow's JSON may lose the order of keys, so each has its time.
        taken |= {uid: [last.timestamp(), run.run_id] for uid in new}
        store.set(key, dict(sorted(taken.items(), key=lambda each: each[1])[-LATER_EVENTS:]))
    mine = {uid for uid, (_, run_id) in taken.items() if run_id == run.run_id}
    own = {uid: job for uid, job in jobs.items() if uid not in taken}
    return own | {uid: job for uid, job in _by_uid(later).items() if uid in mine}


def _by_uid(events: Iterable[Any]) -> dict[str, Job]:
    return {job["uid"]: job for job in map(_job_in, events) if job}


def _job_in(event: Any) -> Job | None:
    """A watcher's event has it as its payload, and a launch's as its extra."""
    extra = event.extra or {}
    job = extra.get("payload") if extra.get("from_trigger") else extra
    return job if isinstance(job, dict) and job.keys() >= {"uid", "state", "result"} else None
