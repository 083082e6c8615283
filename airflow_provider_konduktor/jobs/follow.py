"""The one engine: follow a JobSet and yield what happens. The operator, sensor and trigger all run it."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncGenerator, Container, Iterator, Mapping
from contextlib import suppress

from airflow_provider_konduktor.cluster.client import PATIENCE_SECONDS, ApiError
from airflow_provider_konduktor.cluster.logs import Cursor
from airflow_provider_konduktor.cluster.pool import Cluster
from airflow_provider_konduktor.exceptions import ClusterError, JobFailed
from airflow_provider_konduktor.jobs.diagnosis import casualties, diagnose
from airflow_provider_konduktor.jobs.events import Event, Found, Note
from airflow_provider_konduktor.jobs.outcome import COMPLETED, DELETED, Failure, JobRef, JobSummary, Outcome
from airflow_provider_konduktor.jobs.output import LogStreams, tail
from airflow_provider_konduktor.jobs.result import FRAME_SEARCH_LINES, read_result, without_frames
from airflow_provider_konduktor.jobs.startup import Timeouts, next_deadline, obstacles
from airflow_provider_konduktor.jobs.state import RUNNING, JobState
from airflow_provider_konduktor.jobs.view import JobView

LAST_LINES = 30
LAST_LINE_LENGTH = 1000


@dataclasses.dataclass(frozen=True)
class Following:
    """How to follow a job.

    Attributes:
        ranks: The ranks whose logs to stream.
        timeouts: How long the job may take to get a node, and to start.
        seconds: How long to follow. After that the events end with no Outcome. 0 takes one look.
        cursors: Where an earlier look stopped in each log.
    """

    ranks: Container[int] = ()
    timeouts: Timeouts = dataclasses.field(default_factory=Timeouts)
    seconds: float | None = None
    cursors: Mapping[str, Cursor] = dataclasses.field(default_factory=dict)


async def follow(cluster: Cluster, ref: JobRef, how: Following) -> AsyncGenerator[Event, None]:
    """The job's events. The last is its Outcome. It only reads: stopping a job is the caller's business."""
    wake = asyncio.Event()
    view = JobView(cluster, ref, wake)
    streams = LogStreams(cluster, how.ranks, how.cursors, wake)
    follower = _Follower(cluster, view, streams, how)
    try:
        with view.watching():
            while not (streams.closing and streams.is_drained):
                wake.clear()
                for output in streams.take():
                    yield output
                if not streams.closing:
                    await follower.look()
                for news in follower.take():
                    yield news
                if not (streams.closing and streams.is_drained):
                    await _sleep(wake, None if streams.closing else follower.wake_at)
        if follower.outcome:
            yield follower.outcome
    finally:
        await streams.cancel()


async def _sleep(wake: asyncio.Event, until: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(None if until is None else until - time.time()):
            await wake.wait()


class _Follower:
    """Turns each look at the job into news and, in the end, an outcome."""

    def __init__(self, cluster: Cluster, view: JobView, streams: LogStreams, how: Following) -> None:
        self.outcome: Outcome | None = None
        self.wake_at: float | None = None
        self._cluster = cluster
        self._view = view
        self._streams = streams
        self._timeouts = how.timeouts
        self._leave_at = None if how.seconds is None else time.time() + how.seconds
        self._news: list[Event] = []
        self._said: set[str] = set()
        self._attempt: int | None = None
        self._last_lines: dict[str, list[str]] = {}

    def take(self) -> list[Event]:
        news, self._news = self._news, []
        return news

    async def look(self) -> None:
        due = self.wake_at is not None and time.time() >= self.wake_at
        if not (self._view.changed or due):
            return
        self.wake_at = self._leave_at
        if self._view.is_current:
            await self._look_at(self._view.state() or await self._find())
        elif self._view.trouble:
            self._say({"trouble": f"Out of touch with the cluster, and trying again. {self._view.trouble}"})
        else:
            self.wake_at = None  # Even a single look waits for the first answer.
            return
        if self.outcome or (self._leave_at is not None and time.time() >= self._leave_at):
            self._streams.close()

    async def _find(self) -> JobState | None:
        if self._view.ref.uid:
            await self._view.find_jobset()
        return self._view.state()

    async def _look_at(self, state: JobState | None) -> None:
        ref = self._view.ref
        if state is None:
            if ref.uid:
                self.outcome = _deleted(JobSummary(ref.name, ref.namespace, ref.uid, DELETED))
            else:
                self._say({"missing": f"There is no JobSet {ref.namespace}/{ref.name} yet. Waiting for it."})
            return
        if self._attempt is None:
            self._attempt = state.restarts
            self._news.append(Found(ref))
        if state.is_over:
            await self._view.refresh_pods()
            state = self._view.state() or state
        self._streams.update(state.all_ranks)
        await self._keep_last_lines(state)
        self._news += map(Note, self._restarts(state))
        if state.is_over:
            self.outcome = await self._conclude(state)
            return
        running = "Its one rank is running." if state.size == 1 else f"All {state.size} ranks are running."
        self._say({f"running {state.restarts}": running} if state.phase == RUNNING else obstacles(state))
        if deadline := next_deadline(state, self._timeouts):
            self.wake_at = min(deadline.at, self.wake_at or deadline.at)
            if time.time() >= deadline.at:
                self.outcome = Outcome(state.summary(time.time()), deadline.failure)

    def _say(self, facts: dict[str, str]) -> None:
        """Each fact once, for as long as it holds."""
        self._news += [Note(text) for key, text in facts.items() if key not in self._said]
        self._said = set(facts)

    async def _keep_last_lines(self, state: JobState) -> None:
        """Fetch them as soon as a rank fails, since a restart deletes its pod."""
        for attempt in {self._attempt or 0, state.restarts}:
            for first in casualties(state.ranks_of(attempt))[:1]:
                if first.rank.uid not in self._last_lines:
                    try:
                        lines = await tail(self._cluster, first.rank.log_source(first.container), LAST_LINES)
                    except ClusterError:
                        lines = []
                    kept = [line[:LAST_LINE_LENGTH] for line in without_frames(lines)]
                    self._last_lines[first.rank.uid] = kept

    def _restarts(self, state: JobState) -> Iterator[str]:
        for attempt in range(self._attempt or 0, state.restarts):
            failure = diagnose(state, attempt, self._last_lines)
            yield str(JobFailed(failure.summary, last_lines=failure.last_lines))
            yield f"All ranks start again, as attempt {attempt + 2}."
        self._attempt = state.restarts

    async def _conclude(self, state: JobState) -> Outcome:
        job = state.summary(time.time())
        if state.phase == DELETED:
            return _deleted(job)
        if state.phase != COMPLETED:
            return Outcome(job, diagnose(state, state.restarts, self._last_lines))
        try:
            return Outcome(dataclasses.replace(job, result=await self._result(state)))
        except ValueError as cause:
            return Outcome(job, Failure("ResultError", f"{job.name} completed, but its result.json {cause}."))

    async def _result(self, state: JobState) -> object:
        first = next((rank for rank in state.ranks if rank.number == 0 and rank.phase == "Succeeded"), None)
        if first is None:
            self._news.append(Note("No finished pod of rank 0 is left, so there is no result to read."))
        if first is None or first.report is None:
            return None
        frames = []
        if first.report.sha256:
            try:
                frames = await tail(self._cluster, first.log_source(), FRAME_SEARCH_LINES, PATIENCE_SECONDS)
            except ApiError as error:
                if error.status not in (400, 404):
                    raise  # The log is still there, so another try can read it.
                raise ValueError(f"travels in rank 0's log, which cannot be read: {error}") from None
        result, notes = read_result(first.report, frames)
        self._news += map(Note, sorted(notes))
        return result


def _deleted(job: JobSummary) -> Outcome:
    return Outcome(job, Failure("JobFailed", f"{job.name} was deleted before it was seen to finish."))
