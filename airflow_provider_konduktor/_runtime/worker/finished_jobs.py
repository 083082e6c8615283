"""Tell a task which finished jobs triggered its DAG run."""

from collections.abc import Iterable
from typing import Any

from airflow.sdk import Asset, Context

from airflow_provider_konduktor._airflow.assets import AssetStateStoreAccessor, InletEventsAccessor

Job = dict[str, Any]
# A triggerer may send a batch of events twice. This is well over the size of such a batch.
EARLIER_EVENTS = 200
LATER_EVENTS = 500


def finished_jobs(context: Context) -> list[Job]:
    """Return the summaries of the jobs whose asset events triggered this run.

    Airflow may start one run for several events, and an event may be delivered twice. Each job is returned
    once, and a job that another run has received is left out. See docs/guides/writing-dags.md.
    """
    found: dict[str, Job] = {}
    for asset, triggering in context["triggering_asset_events"].items():
        events = sorted(triggering, key=lambda event: event.timestamp)
        if not (isinstance(asset, Asset) and any(map(_job_of, events))):
            continue
        first = events[0].timestamp
        history = InletEventsAccessor(asset.name).before(first.isoformat()).ascending(False)
        repeats = _by_uid(event for event in history.limit(EARLIER_EVENTS) if event.timestamp < first)
        jobs = _by_uid(events)
        if context["dag"].max_active_runs == 1:
            jobs = _claim_waiting_jobs(context, asset.name, events[-1].timestamp, jobs)
        found |= {uid: job for uid, job in jobs.items() if uid not in repeats}
    return list(found.values())


def _claim_waiting_jobs(context: Context, asset: str, last: Any, jobs: dict[str, Job]) -> dict[str, Job]:
    """Return `jobs`, plus those whose events Airflow has left waiting, minus those that a run has claimed.

    Of the events that arrive while a run is queued, Airflow 3.3 gives that run only the first. The rest go to
    the next run, which does not start until yet another event arrives. So this run claims them, and records
    that in the asset's state store for the next run to see. The store has no lock, so this is safe only for
    runs that never overlap.
    """
    run, store = context["dag_run"], AssetStateStoreAccessor(name=asset)
    key = f"konduktor.taken.{run.dag_id}"
    taken: Any = store.get(key) or {}
    later = list(InletEventsAccessor(asset).after(last.isoformat()).limit(LATER_EVENTS))
    started_at = run.start_date or last
    waiting = _by_uid(event for event in later if not event.created_dagruns and event.timestamp <= started_at)
    if new := waiting.keys() - taken.keys() - jobs.keys():
        # Airflow's JSON may lose the order of keys, so each entry has a time by which to drop the oldest.
        taken |= {uid: [last.timestamp(), run.run_id] for uid in new}
        store.set(key, dict(sorted(taken.items(), key=lambda entry: entry[1])[-LATER_EVENTS:]))
    claimed = {uid for uid, (_, run_id) in taken.items() if run_id == run.run_id}
    unclaimed = {uid: job for uid, job in jobs.items() if uid not in taken}
    return unclaimed | {uid: job for uid, job in _by_uid(later).items() if uid in claimed}


def _by_uid(events: Iterable[Any]) -> dict[str, Job]:
    return {job["uid"]: job for job in map(_job_of, events) if job}


def _job_of(event: Any) -> Job | None:
    """Return the job summary in an asset event, or None if it has none.

    An event from a watcher has the summary as its payload, and one from a launch as its extra.
    """
    extra = event.extra or {}
    job = extra.get("payload") if extra.get("from_trigger") else extra
    return job if isinstance(job, dict) and job.keys() >= {"uid", "state", "result"} else None
