"""Report the end of each JobSet that matches a pattern, for `JobSetFinishedTrigger`.

Each matching JobSet gets a monitor of its own. When a monitor ends, its outcome is yielded, and the JobSet is
then stored as reported. A crash between those two steps repeats an event, and never loses one.
"""

import asyncio
from collections.abc import AsyncGenerator, Container
from contextlib import aclosing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from airflow_provider_konduktor._core.jobs.status.failure import diagnose
from airflow_provider_konduktor._core.jobs.status.fallback import leaves_cluster
from airflow_provider_konduktor._core.jobs.status.outcome import (
    DELETED,
    FAILED,
    Failure,
    JobRef,
    Outcome,
    job_uid,
)
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.usage import summarize
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitor, JobMonitorOptions
from airflow_provider_konduktor._core.kube.informer import WatchSpec, one_key
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.watch_set import WatchSet
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

# This is also the most events that one crash can repeat.
BATCH_SIZE = 50
MAX_TRIES_AFTER_END = 6
FinishedJob = tuple[Object, Outcome]


class ReportedJobs(Protocol):
    """Stores the short UIDs of the JobSets that were reported and still exist."""

    async def load(self) -> set[str] | None:
        """Return the short UIDs, or None if they have never been saved."""

    async def save(self, uids: set[str], /) -> None: ...


def short_uid(jobset: Object) -> str:
    """Return the random end of the job's UID, which is short so that thousands fit in one stored value."""
    return job_uid(jobset)[-12:]


async def watch_finished_jobs(
    cluster: Cluster, namespace: str, selector: str, pattern: str, states: Container[str], store: ReportedJobs
) -> AsyncGenerator[list[FinishedJob], None]:
    """Yield batches of the JobSets that have ended in one of `states`.

    A batch is saved as reported when the caller asks for the next. JobSets that had ended before the very
    first list are never yielded.

    Of several events at once, Airflow 3.3 starts a run for the first and holds the others until a later event
    comes. The last JobSet of a burst is therefore yielded alone, after a pause.
    """
    tasks: dict[str, asyncio.Task[FinishedJob]] = {}
    try:
        with _MatchingJobSets(cluster, namespace, pattern) as matches:
            watch = matches.add(WatchSpec("JobSet", one_key, labels=selector), "", matches.on_jobset)
            reported = await store.load()
            await matches.wait_until(lambda: matches.is_synced or watch.has_listed)
            if reported is None:
                reported = {uid for uid, match in matches.new.items() if match.ended.is_set()}
                await store.save(reported)
            while True:
                for uid, match in matches.take_new().items():
                    if uid not in reported and uid not in tasks:
                        tasks[uid] = asyncio.create_task(_wait_for_end(cluster, match))
                        tasks[uid].add_done_callback(lambda _: matches.notify())
                if done := [uid for uid, task in tasks.items() if task.done()][:BATCH_SIZE]:
                    # A triggerer that has taken over this trigger may have reported them already.
                    reported |= await store.load() or set()
                    ended = {uid: tasks[uid].result() for uid in done}
                    batch = [uid for uid in done if uid not in reported and ended[uid][1].job.state in states]
                    # A job that has gone on to another cluster has not ended, and may come back.
                    left = {uid for uid in done if _has_left_cluster(*ended[uid])}
                    batch = [uid for uid in batch if uid not in left]
                    for uid in left:
                        matches.forget(uid, ended[uid][0])
                    if len(batch) > 1:
                        done.remove(batch.pop())
                    tasks = {uid: task for uid, task in tasks.items() if uid not in done}
                    yield [ended[uid] for uid in batch]
                    reported = reported.union(set(done) - left) & matches.existing.keys()
                    await store.save(reported)
                    await asyncio.sleep(timings.finished_batch_pause if batch else 0)
                else:
                    await matches.sleep()
                    matches.wake.clear()
                    await matches.wait_for_answers()
    finally:
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)


@dataclass
class _Match:
    jobset: Object
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class _MatchingJobSets(WatchSet):
    """Keeps the JobSets whose names match a pattern, by short UID."""

    def __init__(self, cluster: Cluster, namespace: str, pattern: str) -> None:
        super().__init__(cluster, namespace)
        self.existing: dict[str, _Match] = {}
        self.new: dict[str, _Match] = {}
        self._pattern = pattern

    def take_new(self) -> dict[str, _Match]:
        new, self.new = self.new, {}
        return new

    def forget(self, uid: str, jobset: Object) -> None:
        """Drop a job whose last JobSet here was `jobset`, or follow it anew if it has another by now."""
        match = self.existing.pop(uid, None)
        if match and match.jobset["metadata"]["uid"] != jobset["metadata"]["uid"]:
            self.on_jobset(match.jobset, gone=False)

    def on_jobset(self, item: Object, gone: bool) -> None:
        if not fnmatchcase(item["metadata"]["name"], self._pattern):
            return
        if (uid := short_uid(item)) not in self.existing:
            self.existing[uid] = self.new[uid] = _Match(item)
            self.notify()
        state = JobState(item, (), gone)
        match = self.existing.pop(uid) if gone and not state.replacement else self.existing[uid]
        match.jobset = item
        if state.is_over:
            match.ended.set()


def _has_left_cluster(jobset: Object, outcome: Outcome) -> bool:
    return outcome.job.state == DELETED and leaves_cluster(JobState(jobset, ()))


async def _wait_for_end(cluster: Cluster, match: _Match) -> FinishedJob:
    """Monitor a JobSet until it ends, and fall back on its own status if it is deleted or cannot be read.

    Monitoring starts early because the pods, which hold the result, may be deleted as soon as the job ends.
    """
    failure = outcome = None
    tries_left = MAX_TRIES_AFTER_END
    while tries_left and not outcome:
        if match.ended.is_set():
            tries_left -= 1
        monitor = JobMonitor(cluster, JobRef.of(match.jobset), JobMonitorOptions(gives_up=False))
        try:
            async with aclosing(monitor.events()) as events:
                [outcome] = [event async for event in events if isinstance(event, Outcome)]
        except ClusterError as error:  # One job that cannot be read must not hold back the others.
            failure = Failure("ClusterError", str(error))
            await asyncio.sleep(timings.finished_retry_interval)
    # A job that is stopped during a replacement has no last JobSet to wait for.
    if outcome and (outcome.job.state != DELETED or Replacement.of(match.jobset)):
        return match.jobset, outcome
    await match.ended.wait()
    state = JobState(match.jobset, (), gone=True)
    if outcome and not state.end_condition:
        return match.jobset, outcome
    failure = diagnose(state, state.restarts, {}) if state.phase == FAILED else failure
    return match.jobset, Outcome(summarize(state, state.created_at), failure)
