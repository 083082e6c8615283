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
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions, monitor_job
from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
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
    matches, tasks = _Matches(pattern), dict[str, asyncio.Task[Ended]]()
    try:
        with cluster.subscribe(WatchSpec("JobSet", _one_key, labels=selector), namespace, "", matches):
            told = await reported.load()
            await matches.first_look()
            if told is None:
                await reported.save(
                    told := {mark for mark, each in matches.new.items() if each.over.is_set()}
                )
            while True:
                for mark, match in matches.take_new().items():
                    if mark not in told and mark not in tasks:
                        tasks[mark] = asyncio.create_task(_end_of(cluster, match))
                        tasks[mark].add_done_callback(lambda _: matches.wake.set())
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
                    await matches.change()
    finally:
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)


def _one_key(_: Object) -> list[str]:
    return [""]


@dataclass
class _Match:
    jobset: Object
    over: asyncio.Event = field(default_factory=asyncio.Event)


class _Matches:
    def __init__(self, pattern: str) -> None:
        self.present: dict[str, _Match] = {}
        self.new: dict[str, _Match] = {}
        self.wake = asyncio.Event()
        self._pattern = pattern
        self._has_looked = False
        self._error: Exception | None = None

    async def first_look(self) -> None:
        while not self._has_looked:
            await self.change()

    async def change(self) -> None:
        await self.wake.wait()
        self.wake.clear()
        if self._error:
            raise self._error

    def take_new(self) -> dict[str, _Match]:
        new, self.new = self.new, {}
        return new

    def seen(self, kind: str, item: Object, gone: bool) -> None:
        if not fnmatchcase(item["metadata"]["name"], self._pattern):
            return
        if (mark := mark_of(item)) not in self.present:
            self.present[mark] = self.new[mark] = _Match(item)
            self.wake.set()
        match = self.present.pop(mark) if gone else self.present[mark]
        match.jobset = item
        if JobState(item, (), gone).is_over:
            match.over.set()

    def on_synced(self, kind: str) -> None:
        self._has_looked = True
        self.wake.set()

    def on_error(self, kind: str, error: Exception, fatal: bool) -> None:
        if fatal:
            self._error = error
            self.wake.set()


async def _end_of(cluster: Cluster, match: _Match) -> Ended:
    """It is followed from the start, since its pods, and the result with them, may go as soon as it ends."""
    failure, outcome, tries_left = None, None, TRIES_AFTER_THE_END
    while tries_left and not outcome:
        tries_left -= match.over.is_set()
        try:
            async with aclosing(
                monitor_job(cluster, JobRef.of(match.jobset), JobMonitorOptions(gives_up=False))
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
