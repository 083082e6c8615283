"""The one engine for rollouts: follow one and yield what happens. Operator, sensor and trigger run it."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace

from airflow_provider_konduktor._core.jobs.status.failure import duration
from airflow_provider_konduktor._core.jobs.watch.monitor import sleep_until
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.monitor.events import LogPosition, Note, Output, Progress
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.monitor.reminder import Reminder
from airflow_provider_konduktor._core.pods.log_tail import last_lines_of
from airflow_provider_konduktor._core.serving import finish
from airflow_provider_konduktor._core.serving.cache import SERVICES, DeploymentCache
from airflow_provider_konduktor._core.serving.diagnosis import Diagnosis, Fault, shown_warnings
from airflow_provider_konduktor._core.serving.history import Rollout, RolloutResult
from airflow_provider_konduktor._core.serving.lookup import endpoint_of, read_state, terminating_objects
from airflow_provider_konduktor._core.serving.outcome import (
    DeploymentSummary,
    RolloutFailure,
    RolloutOutcome,
    RolloutRef,
)
from airflow_provider_konduktor._core.serving.state import DeploymentState, Replica
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import KonduktorError, SpecError

WAITING = "waiting"
WHO_REMOVES = "A run that waits its turn removes a first version that fails, and its log then has the cause."


@dataclass(frozen=True)
class RolloutMonitorOptions:
    """How to follow a Deployment.

    Attributes:
        is_own: The rollout is the follower's own, so a new pod's log is streamed and an address awaited.
        until_gone: Wait only for a Deployment or its Service, which is being deleted, to go.
        seconds: How long to follow. After that the events end with no Ending. 0 takes one look.
        position: Where an earlier follower stopped.
    """

    is_own: bool = False
    until_gone: bool = False
    seconds: float | None = None
    position: LogPosition = field(default_factory=LogPosition)


async def monitor_rollout(
    cluster: Cluster, ref: RolloutRef, how: RolloutMonitorOptions
) -> AsyncGenerator[Note | Output | Progress | RolloutOutcome, None]:
    """The last event is the Ending. Only a rollout that `ref` names is kept or rolled back."""
    wake = asyncio.Event()
    alarm = DeploymentCache(cluster, ref, wake)
    streams = LogStreams(cluster, (0,) if how.is_own else (), how.position.cursors, wake, Replica.noun)
    follower = _Follower(cluster, ref, how, alarm, streams)
    try:
        with alarm.watching():
            while not (streams.closing and streams.is_drained):
                wake.clear()
                for output in streams.take():
                    yield output
                if not streams.closing and (alarm.changed or time.time() >= follower.wake_at):
                    await follower.look()
                for news in follower.take_news():
                    yield news
                if not (streams.closing and streams.is_drained):
                    await sleep_until(wake, math.inf if streams.closing else follower.wake_at)
        if follower.ending:
            yield follower.ending
    finally:
        await streams.cancel()


class _Follower:
    def __init__(
        self,
        cluster: Cluster,
        ref: RolloutRef,
        how: RolloutMonitorOptions,
        alarm: DeploymentCache,
        streams: LogStreams,
    ) -> None:
        self.ending: RolloutOutcome | None = None
        self.wake_at = math.inf
        self._cluster = cluster
        self._ref = ref
        self._how = how
        self._alarm = alarm
        self._streams = streams
        self._leave_at = math.inf if how.seconds is None else time.time() + how.seconds
        # Its uid is the rollout's id, or the Deployment's uid where no rollout of ours was under way.
        self._told = how.position.progress
        self._news: list[Note | Progress] = []
        self._first_seen = FirstSeen()
        self._reminder = Reminder(timings.first_rollout_reminder)
        self._streamed: dict[str, Replica] = {}
        self._seen: RolloutFailure | None = None

    def take_news(self) -> list[Note | Progress]:
        news, self._news = self._news, []
        return news

    async def look(self) -> None:
        alarm, self.wake_at = self._alarm, self._leave_at
        alarm.changed = False
        if alarm.is_current:
            await self._look_at(await read_state(self._cluster, self._ref, math.inf))
        elif alarm.trouble:
            self._tell(
                dict.fromkeys(self._told.said, "")
                | {"contact": f"Contact with the cluster is lost. {alarm.trouble}"}
            )
        else:
            self.wake_at = math.inf  # Even a single look waits for the first answer.
            return
        if self.ending or time.time() >= self._leave_at:
            self._streams.close()

    async def _look_at(self, state: DeploymentState | None) -> None:
        ref = self._ref
        if self._how.until_gone:
            if not (going := await terminating_objects(self._cluster, ref, state, math.inf)):
                self._end(None)
            for item in (each for each in going if each["kind"] == SERVICES.kind):
                self._alarm.subscribe(SERVICES, item["metadata"]["name"])
        elif state and not state.is_leaving:
            await self._look_at_present(state)
        elif ref.rollout or self._told.uid:
            self._lost("Deleted", f"The Deployment {ref.name} was deleted before it had rolled out.")
        else:
            self._tell({"absent": f"There is no Deployment {ref.namespace}/{ref.name}. Waiting for it."})

    async def _look_at_present(self, state: DeploymentState) -> None:
        rollout, own = state.history.in_progress, self._ref.rollout
        if verdict := state.history.result_of(own or self._told.uid):
            await self._report(state, verdict)
        elif own and not (rollout and rollout.id == own):
            self._lost("Replaced", f"{state.name} has been replaced, and no longer tells of this rollout.")
        elif rollout and own and state.was_edited:
            await self._fail(
                state, Fault(0, "Replaced", "its template is no longer the one that was applied.")
            )
        elif not (state.has_served if own else state.rolled_out):
            await self._wait(state, rollout)
        elif own:
            self._stream(state, rollout)
            await self._keep(state)
        else:
            await self._await_address(state, state.summary(), math.inf)

    async def _wait(self, state: DeploymentState, rollout: Rollout | None) -> None:
        warnings = await shown_warnings(self._cluster, state, list(self._alarm.warnings.values()))
        diagnosis, now = Diagnosis(state, warnings), time.time()
        self._stream(state, rollout)
        fault = diagnosis.next_fault(rollout, self._first_seen, now)
        if fault and fault.at <= now:
            await self._fail(state, fault)
            return
        count = f"{state.new_ready} of {state.replicas} new pods are ready."
        first = {
            each.name: f"Replica 0 is the pod {each.name}, on node {each.node}."
            for each in self._streamed.values()
            if each.node and not each.gone
        }
        facts = (
            ({count: count} if state.new_ready or not self._how.is_own else {})
            | first
            | diagnosis.obstacles()
        )
        self._tell(facts, rollout.id if rollout else state.deployment["metadata"]["uid"])
        since = rollout.started_at if rollout else self._first_seen.since(WAITING, True, now)
        if since and self._reminder.is_due(since, now):
            told = f"Still waiting, after {duration(now - since)}. {diagnosis.describe_wait()}"
            self._news.append(Note(told, is_reminder=True))
            self._reminder.postpone(now)
        self.wake_at = min(self.wake_at, self._reminder.at, fault.at if fault else math.inf)

    async def _keep(self, state: DeploymentState) -> None:
        try:
            await finish.promote(self._cluster, self._ref)
        except SpecError as refusal:
            await self._fail(state, Fault(0, "Refused", str(refusal)))
        else:
            await self._look_at(await read_state(self._cluster, self._ref, math.inf))

    def _stream(self, state: DeploymentState, rollout: Rollout | None) -> None:
        """Not a pod from before the rollout, which may have a month of log."""
        if not (self._how.is_own and rollout):
            return
        now = {each.uid: each for each in state.new_pods[:1] if each.created_at >= rollout.started_at}
        self._streamed = {uid: replace(each, gone=True) for uid, each in self._streamed.items()} | now
        self._streams.update(self._streamed.values())

    async def _fail(self, state: DeploymentState, fault: Fault) -> None:
        """The lines come first: a rollback removes the pod, and the Secrets whose values they must hide."""
        replica, summary = fault.replica, f"The rollout of {state.name} failed: {fault.cause.rstrip('.')}."
        lines = await self._last_lines(replica, fault.container) if replica else []
        self._seen = RolloutFailure(summary, fault.reason, replica.name if replica else None, lines)
        if not self._ref.rollout:
            self._end(state.summary(), self._seen)
            return
        try:
            told = await finish.fail_rollout(self._cluster, self._ref, self._seen)
        except KonduktorError as error:
            error.args = (f"{summary} It could not be rolled back. {error}",)
            raise
        if told:
            await finish.finalize(self._cluster, self._ref)
            self._end(None, told)
        else:  # Another follower has ended it.
            await self._look_at(await read_state(self._cluster, self._ref, math.inf))

    async def _last_lines(self, replica: Replica, container: str | None) -> list[str]:
        source = replica.log_source(container)
        lines = await last_lines_of(self._cluster, source)
        return lines or self._streams.last_lines(replica, container)

    async def _report(self, state: DeploymentState, verdict: RolloutResult) -> None:
        if self._ref.rollout:
            await finish.finalize(self._cluster, self._ref)
        if verdict.failure:
            streamed = [self._streams.last_lines(each) for each in self._streamed.values()]
            seen = self._seen or RolloutFailure("", "", last_lines=streamed[-1] if streamed else [])
            self._end(
                None,
                replace(
                    seen, summary=verdict.failure, reason=verdict.reason, rolled_back=verdict.rolled_back
                ),
            )
            return
        summary = replace(
            state.summary(), revision=verdict.revision, metadata=verdict.metadata, rolled_out=True
        )
        if self._ref.rollout and not self._how.is_own:
            self._end(summary)
        else:
            await self._await_address(state, summary, verdict.at + (verdict.timeout or math.inf))

    async def _await_address(self, state: DeploymentState, summary: DeploymentSummary, until: float) -> None:
        endpoint = await endpoint_of(self._cluster, state, math.inf)
        if not endpoint.awaited:
            self._end(replace(summary, endpoint=endpoint.url))
        elif time.time() >= until:
            cause = f"{state.name} serves, but its Service got no address within startup_timeout."
            remedy = f"`kubectl describe service {endpoint.awaited}` may say why."
            self._end(summary, RolloutFailure(f"{cause} {remedy}", "NoAddress"))
        else:
            self._alarm.subscribe(SERVICES, endpoint.awaited)
            self._tell(
                {"address": f"Its pods are ready. Waiting for the address of the Service {endpoint.awaited}."}
            )
            self.wake_at = min(self.wake_at, until)

    def _tell(self, facts: dict[str, str], subject: str | None = None) -> None:
        """Each once, for as long as it holds."""
        self._news += (Note(text) for key, text in facts.items() if key not in self._told.said)
        if (progress := Progress(subject or self._told.uid, None, tuple(facts))) != self._told:
            self._news.append(progress)
            self._told = progress

    def _lost(self, reason: str, summary: str) -> None:
        told = f"{summary} {WHO_REMOVES}" if self._how.is_own else summary
        self._end(None, self._seen or RolloutFailure(told, reason))

    def _end(self, summary: DeploymentSummary | None, failure: RolloutFailure | None = None) -> None:
        ref = self._ref
        self.ending = RolloutOutcome(
            summary or DeploymentSummary(ref.name, ref.namespace), ref.rollout, failure
        )
