"""Follow a JobSet until it ends, or until a deadline says that it never will."""

import time
from collections.abc import Callable, Container
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from airflow_provider_konduktor._core.jobs.cache import JobCache
from airflow_provider_konduktor._core.jobs.recovery.controller import Recovery, Rights, has_owning_task
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts, next_deadline
from airflow_provider_konduktor._core.jobs.status.failure import diagnose
from airflow_provider_konduktor._core.jobs.status.fallback import may_go_on
from airflow_provider_konduktor._core.jobs.status.lost_pods import is_on_lost_node
from airflow_provider_konduktor._core.jobs.status.outcome import (
    COMPLETED,
    DELETED,
    Failure,
    JobRef,
    JobSummary,
    Outcome,
    result_failure,
)
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.run_history import RunHistory
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.usage import summarize
from airflow_provider_konduktor._core.jobs.watch.failure_logs import FailureLogs
from airflow_provider_konduktor._core.jobs.watch.reporter import JobReporter, failure_facts
from airflow_provider_konduktor._core.jobs.watch.result import has_lost_result, read_job_result
from airflow_provider_konduktor._core.jobs.watch.stall import StallDetector
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.monitor.events import LogPosition, Note
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.monitor.loop import AT_ONCE, Monitor
from airflow_provider_konduktor._core.pods import log_tail
from airflow_provider_konduktor._core.pods.result import FramesLost
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


@dataclass(frozen=True)
class JobMonitorOptions:
    """Says how to follow a job.

    Attributes:
        ranks: The ranks whose logs to stream.
        timeouts: How long the job may take to get a node, and to start.
        seconds: How long to follow. After that the events end with no outcome. 0 reconciles once.
        position: Where an earlier monitor stopped.
        owns: Whether the job belongs to the caller's task. Only then is its run history saved.
        recovers: Whether to move the job off a lost or a bad node, even if the caller does not own it. That
            applies only to a job that this provider launched, and that no task waits for as its owner.
        gives_up: If false, deadlines are ignored and only the JobSet's own end ends the wait.
        is_launcher: Whether the caller acts on an outcome that has a `request`.
        until: Ends the wait before the job ends, with an outcome that has no failure.
    """

    ranks: Container[int] = ()
    timeouts: Timeouts = field(default_factory=Timeouts)
    seconds: float | None = None
    position: LogPosition = field(default_factory=LogPosition)
    owns: bool = False
    recovers: bool = False
    gives_up: bool = True
    is_launcher: bool = False
    until: Callable[[JobState], bool] | None = None


class JobMonitor(Monitor[Outcome]):
    """Follows a JobSet. It never stops a job: if it gives up on one, its caller has to."""

    def __init__(self, cluster: Cluster, ref: JobRef, options: JobMonitorOptions) -> None:
        position = options.position
        self.cache = JobCache(cluster, replace(ref, uid=ref.uid or position.progress.uid))
        self.reporter = JobReporter(position.progress)
        streams = LogStreams(cluster, options.ranks, position.cursors, self.cache.wake, Rank.noun)
        super().__init__(self.cache, streams, self.reporter, options.seconds)
        self._options = options
        self._stall_detector = StallDetector(cluster, reminds=options.owns or bool(options.ranks))
        self._failure_logs = FailureLogs(cluster, streams, self.reporter.note)
        self._last_lines = self._failure_logs.last_lines
        self._read_result = partial(read_job_result, cluster, streams, self.reporter.note)
        rights = Rights(options.owns, options.recovers, options.is_launcher)
        self._recovery = Recovery(
            self.cache,
            rights,
            self._last_lines,
            self._read_result,
            self.reporter.note,
            options.timeouts.queue,
        )
        self._saved_history = RunHistory()
        self._resumed = bool(position.cursors)
        # A watch can go silent, so a deadline fails a job only after a direct read has confirmed it.
        self._confirming_failure = False

    async def reconcile(self) -> None:
        state = await self._current_state()
        ref = self.cache.ref
        self.reporter.uid = ref.uid
        if await self._recovery.awaits_successor(state):
            self.wake_by(self._recovery.wake_at)
        elif wait_until := self._wait_for_pod_watch(state):
            self.wake_at = wait_until
        elif not self.cache.is_synced:
            return  # An optional watch has just started. Its first answer wakes the loop.
        elif state:
            await self._reconcile_job(state)
        elif ref.uid:
            self.outcome = _deleted_outcome(JobSummary(ref.name, ref.namespace, ref.uid, DELETED))
        else:
            missing = f"There is no JobSet {ref.namespace}/{ref.name} yet. Waiting for it."
            self.reporter.report_facts({"missing": missing})

    def _wait_for_pod_watch(self, state: JobState | None) -> float | None:
        """Return until when to wait for the pod watch, if the JobSet has failed and no pod shows why.

        A pod that was deleted is in no list, so only the watch can deliver its last state. The wait starts
        again after each outage, when the watch has to catch up.
        """
        now = time.time()
        key = f"unexplained after {self.reporter.outages} outages"
        since = self.first_seen.since(key, bool(state and self.reporter.has_unexplained_failure(state)), now)
        if since and (until := min(since + timings.pod_watch_lag, self.timeout_at)) > now:
            return until
        self.first_seen.since(key, False, now)
        return None

    async def _reconcile_job(self, state: JobState) -> None:
        self.streams.update(state.all_ranks)
        self.streams.abandon(partial(is_on_lost_node, state))
        await self._failure_logs.update(state, {self.reporter.attempt or 0, state.restarts})
        self.reporter.report_restarts(state, self._last_lines)
        faults = self._recovery.faults
        if await self._recovery.reconcile(state):
            if request := self._recovery.request:
                self.outcome = Outcome(summarize(state, time.time()), request=asdict(request))
            self.wake_by(AT_ONCE)
            return
        self.wake_by(self._recovery.wake_at)
        if faults.may_excuse_failure(state) or self._awaits_fallback(state):
            return
        if state.is_over:
            self.outcome = await self._final_outcome(state)
            return
        now = time.time()
        facts = faults.facts | failure_facts(state, self._failure_logs.announced, self._last_lines)
        self.wake_by(self.reporter.report_state(state, now, self.cache.unreadable, facts))
        await self._save_run_history(state)
        if self._options.until and self._options.until(state):
            self.outcome = Outcome(summarize(state, now))
            return
        failure = await self._check_deadlines(state, now) if self._options.gives_up else None
        if failure and self._confirming_failure:
            self.outcome = Outcome(summarize(state, now), failure)
        self._confirming_failure = bool(failure)
        if failure or not faults.has_silent_nodes:
            self.wake_by(AT_ONCE if failure else self._stall_detector.wake_at)

    def _awaits_fallback(self, state: JobState) -> bool:
        """Return whether the job seems to have failed, but another monitor may yet give it another entry."""
        if not may_go_on(state):
            return False
        stamp, now = state.end_condition.get("lastTransitionTime"), time.time()
        since = parse_time(stamp) if stamp else self.first_seen.since(f"needs {state.jobset_uid}", True, now)
        # A task that owns the job may have to wait for a worker first.
        limit = timings.handover_timeout if has_owning_task(state.jobset) else timings.fallback_reaction
        if now >= (until := (since or now) + limit):
            return False
        self.reporter.report_facts(
            {"needs": "It cannot go on with this entry of resources, and may get another."}
        )
        self.wake_by(until)
        return True

    async def _current_state(self) -> JobState | None:
        """Return the state from the cache, after a direct read wherever a stale state would mislead."""
        cache = self.cache
        state = cache.state()
        # A shared informer may not have delivered a JobSet that was created a moment ago.
        is_expected = state is None and cache.ref.uid
        if is_expected or (state and self._confirming_failure):
            await cache.refresh_jobset()
            await cache.refresh_pods()
            await cache.refresh_workloads()
            state = cache.state()
        if state and state.is_over:
            await cache.refresh_pods()  # The pod watch may lag behind the JobSet watch.
        elif state:
            cache.watch_wait_reasons(state)
        return cache.state() if cache.changed else state

    async def _check_deadlines(self, state: JobState, now: float) -> Failure | None:
        """Return the failure to give up with, if a deadline has passed or the job has stalled."""
        if deadline := next_deadline(state, self._options.timeouts, now, self.first_seen):
            if now >= deadline.at:
                return deadline.failure
            self.wake_by(deadline.at)
        if self._recovery.faults.has_silent_nodes:  # Their logs would not answer.
            return None
        stall = await self._stall_detector.check(state, self.streams.last_output_at, now)
        if isinstance(stall, Note):
            self.reporter.note(stall.text, stall.is_reminder)
            return None
        return stall

    async def _save_run_history(self, state: JobState) -> None:
        history, ref = state.run_history, state.ref
        if (self._options.owns or self._recovery.rights.cover(state.jobset)) and history not in (
            self._saved_history,
            RunHistory.of(state.jobset),
        ):
            self._saved_history = history
            patch, timeout = history.as_patch(state.jobset_uid), timings.log_tail_retry_timeout
            try:
                await self.cluster.patch("JobSet", ref.namespace, ref.name, patch, timeout)
            except ClusterError as error:
                self.reporter.note(f"The job's run time so far could not be saved on its JobSet. {error}")

    async def complete(self, outcome: Outcome) -> Outcome:
        """Add the last lines of the streamed ranks, or of every rank after a stall."""
        if outcome.request:
            return outcome
        state, limit = self.cache.state(), log_tail.LINES_PER_RANK
        ranks = state.ranks if state else []
        shown = log_tail.lowest_ranks(
            pod for pod in ranks if outcome.stalled or pod.number in self._options.ranks
        )
        streamed = {rank.number: self.streams.last_lines(rank)[-limit:] for rank in shown}
        last_lines = {f"rank {number}": lines for number, lines in streamed.items()}
        # A monitor that resumed from a saved position has streamed only the lines since then.
        if outcome.stalled or self._resumed:
            incomplete = [rank for rank in shown if len(streamed[rank.number]) < limit]
            last_lines |= await log_tail.last_lines_by_rank(self.cluster, incomplete)
        failures = [asdict(failure) for failure in self._recovery.faults.failures] if outcome.failure else []
        last_lines = {label: lines for label, lines in last_lines.items() if lines}
        return replace(outcome, last_lines=last_lines, node_failures=failures)

    async def _final_outcome(self, state: JobState) -> Outcome:
        job = summarize(state, time.time())
        if state.phase == DELETED:
            return _deleted_outcome(job)
        if state.phase != COMPLETED:
            return Outcome(job, diagnose(state, state.restarts, self._last_lines))
        if has_lost_result(state):
            self.reporter.note("Rank 0's pod was deleted or its node rebooted, so any result in it is lost.")
            return Outcome(job, result_is_lost=True)
        try:
            return Outcome(replace(job, result=await self._read_result(state)))
        except ValueError as cause:
            return Outcome(job, result_failure(job, cause), result_is_lost=isinstance(cause, FramesLost))


def _deleted_outcome(job: JobSummary) -> Outcome:
    return Outcome(job, Failure("JobFailed", f"{job.name} was deleted before it was seen to finish."))
