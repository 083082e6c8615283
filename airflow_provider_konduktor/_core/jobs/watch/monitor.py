"""The one engine: follow a JobSet and yield what happens. The operator, sensor and trigger all run it."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace

from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts, next_deadline
from airflow_provider_konduktor._core.jobs.status.failure import FailedRank, diagnose, failed_ranks
from airflow_provider_konduktor._core.jobs.status.outcome import (
    COMPLETED,
    DELETED,
    Failure,
    JobRef,
    JobSummary,
    Outcome,
)
from airflow_provider_konduktor._core.jobs.status.run_history import RunHistory
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.cache import JobCache
from airflow_provider_konduktor._core.jobs.watch.reporter import JobReporter
from airflow_provider_konduktor._core.jobs.watch.stall import StallDetector
from airflow_provider_konduktor._core.kube.errors import ApiError, retrying
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.monitor.events import Event, LogPosition, Note
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.pods import log_tail
from airflow_provider_konduktor._core.pods.result import FRAME_SEARCH_LINES, needs_frames, read_result
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


@dataclass(frozen=True)
class JobMonitorOptions:
    """How to follow a job.

    Attributes:
        ranks: The ranks whose logs to stream.
        timeouts: How long the job may take to get a node, and to start.
        seconds: How long to follow. After that the events end with no Outcome. 0 takes one look.
        position: Where an earlier follower stopped.
        owned: The job is the follower's own, so its record is kept up to date. Nothing else is written.
        gives_up: If false, no limit ends the wait, and only the JobSet's own end does.
    """

    ranks: Container[int] = ()
    timeouts: Timeouts = field(default_factory=Timeouts)
    seconds: float | None = None
    position: LogPosition = field(default_factory=LogPosition)
    owned: bool = False
    gives_up: bool = True


async def monitor_job(cluster: Cluster, ref: JobRef, how: JobMonitorOptions) -> AsyncGenerator[Event, None]:
    """The job's events. The last is its Outcome. To stop a job that it gives up on is up to the caller."""
    wake = asyncio.Event()
    view = JobCache(cluster, replace(ref, uid=ref.uid or how.position.progress.uid), wake)
    streams = LogStreams(cluster, how.ranks, how.position.cursors, wake)
    follower = _Follower(cluster, view, streams, how)
    try:
        with view.watching():
            while not (streams.closing and streams.is_drained):
                wake.clear()
                for output in streams.take():
                    yield output
                if not streams.closing:
                    await follower.look()
                for news in follower.narrator.take():
                    yield news
                if not (streams.closing and streams.is_drained):
                    await sleep_until(wake, math.inf if streams.closing else follower.wake_at)
        if follower.outcome:
            yield replace(follower.outcome, last_lines=await follower.last_lines(follower.outcome))
    finally:
        await streams.cancel()


async def sleep_until(wake: asyncio.Event, until: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(until - time.time() if math.isfinite(until) else None):
            await wake.wait()


class _Follower:
    """Turns each look at the job into news and, in the end, an outcome."""

    def __init__(self, cluster: Cluster, view: JobCache, streams: LogStreams, how: JobMonitorOptions) -> None:
        self.outcome: Outcome | None = None
        self.wake_at = math.inf
        self.narrator = JobReporter(view, how.position.progress)
        self._cluster = cluster
        self._view = view
        self._streams = streams
        self._how = how
        self._silence = StallDetector(cluster, reminds=how.owned or bool(how.ranks))
        self._leave_at = math.inf if how.seconds is None else time.time() + how.seconds
        self._last_lines: dict[str, list[str]] = {}
        self._recorded = RunHistory()
        self._first_seen = FirstSeen()
        self._resumed = bool(how.position.cursors)
        # No job is given up on the word of a watch alone, which may have gone silent.
        self._in_doubt = False

    async def look(self) -> None:
        if not (self._view.changed or time.time() >= self.wake_at):
            return
        self.wake_at = self._leave_at
        state = await self._present_state()
        self.narrator.tell_of_contact()
        if until := self._awaiting_a_cause(state):
            self.wake_at = until
            return
        if self._view.is_current:
            await self._look_at(state)
        elif not self._view.trouble:
            self.wake_at = math.inf  # Even a single look waits for the first answer.
            return
        if self.outcome or (time.time() >= self._leave_at and not (self._in_doubt and self._view.is_current)):
            self._streams.close()

    async def _present_state(self) -> JobState | None:
        view = self._view
        if not view.is_current:
            return None
        state = view.state()
        # A shared watch may not have heard of a JobSet made a moment ago.
        if self._in_doubt if state else view.ref.uid:
            await view.refresh_jobset()
            await view.refresh_pods()
            await view.refresh_workloads()
            state = view.state()
        # The watch of pods may lag behind the watch of JobSets.
        if state and state.is_over:
            await view.refresh_pods()
        elif state:
            view.widen(state)
        return view.state() if view.changed else state

    def _awaiting_a_cause(self, state: JobState | None) -> float | None:
        """Until when, if it is. A pod that has been deleted is in no list, so only its watch can tell."""
        now, unexplained = time.time(), bool(state and self.narrator.lacks_a_cause(state))
        since = self._first_seen.since("unexplained", unexplained, now)
        if since and (until := min(since + timings.pod_watch_lag, self._leave_at)) > now:
            return until
        self._first_seen.since("unexplained", False, now)
        return None

    async def _look_at(self, state: JobState | None) -> None:
        ref = self._view.ref
        if state is None:
            if ref.uid:
                self.outcome = _deleted(JobSummary(ref.name, ref.namespace, ref.uid, DELETED))
            else:
                self.narrator.tell_of_absence()
            return
        self._streams.update(state.all_ranks)
        await self._keep_last_lines(state)
        self.narrator.tell_of_restarts(state, self._last_lines)
        if state.is_over:
            self.outcome = await self._conclude(state)
            return
        now = time.time()
        self.narrator.tell_of_state(state, now)
        await self._keep_record(state)
        failure = await self._cause_to_give_up(state, now) if self._how.gives_up else None
        if failure and self._in_doubt:
            self.outcome = Outcome(state.summary(now), failure)
        self._in_doubt = bool(failure)
        self.wake_at = 0 if failure else min(self.wake_at, self.narrator.wake_at, self._silence.wake_at)

    async def _cause_to_give_up(self, state: JobState, now: float) -> Failure | None:
        if deadline := next_deadline(state, self._how.timeouts, now, self._first_seen):
            if now >= deadline.at:
                return deadline.failure
            self.wake_at = min(self.wake_at, deadline.at)
        news = await self._silence.check(state, self._streams.heard_at, now)
        if isinstance(news, Note):
            self.narrator.say(news.text, news.is_reminder)
            return None
        return news

    async def _keep_last_lines(self, state: JobState) -> None:
        """Fetch them as soon as a rank fails, since a restart deletes its pod."""
        for attempt in {self.narrator.attempt or 0, state.restarts}:
            for first in failed_ranks(state, attempt)[:1]:
                known = self._last_lines.get(first.rank.uid)
                # The last attempt's pod stays, so a read that failed is tried once more at the end.
                if first.has_ended and (known is None or (state.is_over and not known)):
                    self._last_lines[first.rank.uid] = await self._last_lines_of(first)

    async def _last_lines_of(self, failed: FailedRank) -> list[str]:
        rank, container = failed.rank, failed.container
        source = rank.log_source(container)
        lines = await log_tail.last_lines_of(self._cluster, source, log_tail.SEARCHED_LINES)
        streamed = self._streams.last_lines(rank, container)
        if lines is None and failed.ending and not streamed:
            self.narrator.say(f"The last lines of rank {rank.number} could not be read.")
        return lines or streamed

    async def _keep_record(self, state: JobState) -> None:
        if self._how.owned and state.run_history not in (self._recorded, RunHistory.of(state.jobset)):
            self._recorded, ref = state.run_history, state.ref
            try:
                patch = state.run_history.as_patch(ref.uid)
                await self._cluster.patch(
                    "JobSet", ref.namespace, ref.name, patch, timings.log_tail_retry_timeout
                )
            except ClusterError as error:
                self.narrator.say(
                    f"The time that it has run so far could not be noted on the JobSet. {error}"
                )

    async def last_lines(self, outcome: Outcome) -> dict[str, list[str]]:
        """Those of the streamed ranks, for a worker to repeat. After a stall, those of every rank."""
        state, stalled = self._view.state(), outcome.stalled
        ranks = log_tail.lowest(
            rank for rank in (state.ranks if state else ()) if stalled or rank.number in self._how.ranks
        )
        streamed = {rank.number: self._streams.last_lines(rank)[-log_tail.LINES_OF_EACH :] for rank in ranks}
        # After a bookmark, only some of them were streamed here.
        short = [
            rank
            for rank in ranks
            if len(streamed[rank.number]) < log_tail.LINES_OF_EACH and (stalled or self._resumed)
        ]
        fetched = await log_tail.last_lines_by_rank(self._cluster, short)
        found = {f"rank {number}": lines for number, lines in streamed.items()} | fetched
        return {label: lines for label, lines in found.items() if lines}

    async def _conclude(self, state: JobState) -> Outcome:
        job = state.summary(time.time())
        if state.phase == DELETED:
            return _deleted(job)
        if state.phase != COMPLETED:
            return Outcome(job, diagnose(state, state.restarts, self._last_lines))
        try:
            return Outcome(replace(job, result=await self._result(state)))
        except ValueError as cause:
            outputs = f" Its outputs are in {job.output_uri}." if job.output_uri else ""
            return Outcome(
                job, Failure("ResultError", f"{job.name} completed, but its result.json {cause}.{outputs}")
            )

    async def _result(self, state: JobState) -> object:
        first = next((rank for rank in state.ranks if rank.number == 0 and rank.phase == "Succeeded"), None)
        if first is None and conventions.is_wrapped(state.jobset):
            self.narrator.say("No finished pod of rank 0 is left, so there is no result to read.")
        if first is None or first.report is None:
            return None
        frames, source = list[str](), first.log_source()
        if needs_frames(first.report):
            try:
                whole = replace(source, hidden=None)
                frames = await log_tail.tail(
                    self._cluster, whole, FRAME_SEARCH_LINES, timings.api_retry_timeout
                )
            except ApiError as error:
                if error.status not in (400, 404):
                    raise  # The log is still there, so another try can read it.
                raise ValueError(f"travels in rank 0's log, which cannot be read: {error}") from None
        # The stream may have had a copy that the node has since rotated away.
        result, notes = read_result(first.report, [*frames, conventions.FRAME, *self._streams.frames(first)])
        shown = await self._without_secrets(result, source.hidden)
        if shown != result:
            notes.add("result.json holds the value of a secret, which arrives as ***.")
        for note in sorted(notes):
            self.narrator.say(note)
        return shown

    async def _without_secrets(self, result: object, hidden: PodSecrets | None) -> object:
        if result is None:
            return None
        try:
            return (await retrying(timings.api_retry_timeout)(mask_for, self._cluster, hidden)).within(result)
        except ApiError:
            raise  # Another try can read them.
        except ClusterError as error:
            raise ValueError(f"cannot be shown: {str(error).rstrip('.')}") from None


def _deleted(job: JobSummary) -> Outcome:
    return Outcome(job, Failure("JobFailed", f"{job.name} was deleted before it was seen to finish."))
