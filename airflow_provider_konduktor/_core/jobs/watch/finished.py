"""Notice each matching JobSet's end, once."""

import asyncio
from collections.abc import AsyncGenerator, Container
from contextlib import aclosing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from airflow_provider_konduktor._core.jobs.status.failure import diagnose
from airflow_provider_konduktor._core.jobs.status.outcome import DELETED, FAILED, Failure, JobRef, Outcome
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitor, JobMonitorOptions
from airflow_provider_konduktor._core.kube.informer import WatchSpec, one_key
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.watch_set import WatchSet
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

# The most endings that a crash can cause to be told again.
BATCH = 50
TRIES_AFTER_THE_END = 6
Ended = tuple[Object, Outcome]


class ReportedJobs(Protocol):
    """The marks of the JobSets that have been told of and still exist. None before the first look."""

    async def load(self) -> set[str] | None: ...

    async def save(self, marks: set[str]) -> None: ...


def mark_of(jobset: Object) -> str:
    """The random end of its UID, so that thousands fit in one stored value."""
    return str(jobset["metadata"]["uid"][-12:])


async def watch_finished_jobs(
    cluster: Cluster,
    namespace: str,
    selector: str,
    pattern: str,
    states: Container[str],
    reported: ReportedJobs,
) -> AsyncGenerator[list[Ended], None]:
    """A batch enters the ledger when the next is asked for. What ended before the first look never comes.

    The last of a burst comes alone and after a pause: Airflow 3.3 starts a run for the first of several
    events, and leaves the others until a later one comes.
    """
    matches, tasks = _Matches(cluster, namespace, pattern), dict[str, asyncio.Task[Ended]]()
    try:
        with matches:
            watch = matches.add(WatchSpec("JobSet", one_key, labels=selector), "", matches.on_jobset)
            told = await reported.load()
            await matches.wait_until(lambda: matches.is_synced or watch.has_listed)
            if told is None:
                await reported.save(
                    told := {mark for mark, each in matches.new.items() if each.over.is_set()}
                )
            while True:
                for mark, match in matches.take_new().items():
                    if mark not in told and mark not in tasks:
                        tasks[mark] = asyncio.create_task(_end_of(cluster, match))
                        tasks[mark].add_done_callback(lambda _: matches.notify())
                if done := [mark for mark, task in tasks.items() if task.done()][:BATCH]:
                    # A triggerer that has taken over from this one may have told of them.
                    told |= await reported.load() or set()
                    ended = {mark: tasks[mark].result() for mark in done}
                    news = [mark for mark in done if mark not in told and ended[mark][1].job.state in states]
                    if len(news) > 1:
                        done.remove(news.pop())
                    tasks = {mark: task for mark, task in tasks.items() if mark not in done}
                    yield [ended[mark] for mark in news]
                    await reported.save(told := told.union(done) & matches.present.keys())
                    await asyncio.sleep(timings.finished_batch_pause if news else 0)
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
    over: asyncio.Event = field(default_factory=asyncio.Event)


class _Matches(WatchSet):
    """Keeps the JobSets whose names match a pattern, by their marks."""

    def __init__(self, cluster: Cluster, namespace: str, pattern: str) -> None:
        super().__init__(cluster, namespace)
        self.present: dict[str, _Match] = {}
        self.new: dict[str, _Match] = {}
        self._pattern = pattern

    def take_new(self) -> dict[str, _Match]:
        new, self.new = self.new, {}
        return new

    def on_jobset(self, item: Object, gone: bool) -> None:
        if not fnmatchcase(item["metadata"]["name"], self._pattern):
            return
        if (mark := mark_of(item)) not in self.present:
            self.present[mark] = self.new[mark] = _Match(item)
            self.notify()
        match = self.present.pop(mark) if gone else self.present[mark]
        match.jobset = item
        if JobState(item, (), gone).is_over:
            match.over.set()


async def _end_of(cluster: Cluster, match: _Match) -> Ended:
    """It is followed from the start, since its pods, and the result with them, may go as soon as it ends."""
    failure, outcome, tries_left = None, None, TRIES_AFTER_THE_END
    while tries_left and not outcome:
        tries_left -= match.over.is_set()
        try:
            async with aclosing(
                JobMonitor(cluster, JobRef.of(match.jobset), JobMonitorOptions(gives_up=False)).events()
            ) as events:
                [outcome] = [event async for event in events if isinstance(event, Outcome)]
        except ClusterError as error:  # One job that cannot be read must not hold back the others.
            failure = Failure("ClusterError", str(error))
            await asyncio.sleep(timings.finished_retry_interval)
    if outcome and outcome.job.state != DELETED:
        return match.jobset, outcome
    await match.over.wait()
    state = JobState(match.jobset, (), gone=True)
    if outcome and not state.ending:
        return match.jobset, outcome
    failure = diagnose(state, state.restarts, {}) if state.phase == FAILED else failure
    return match.jobset, Outcome(state.summary(state.created_at), failure)
