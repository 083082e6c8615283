"""Follow a Deployment's rollout, and promote it or roll it back.

Unlike the monitor of a job, this one also finishes the rollout, since a rollback must not wait for a worker.
"""

import math
import time
from dataclasses import dataclass, field, replace

from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.monitor.loop import Monitor
from airflow_provider_konduktor._core.monitor.reporter import Reporter
from airflow_provider_konduktor._core.pods.log_tail import last_lines_of
from airflow_provider_konduktor._core.pods.wait_reasons import messages_by_key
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


class RolloutMonitor(Monitor[RolloutOutcome]):
    """Follows a Deployment. It changes nothing unless `ref` names a rollout of ours."""

    def __init__(self, cluster: Cluster, ref: RolloutRef, options: RolloutMonitorOptions) -> None:
        position = options.position
        self.cache = DeploymentCache(cluster, ref)
        self.reporter = Reporter(position.progress, timings.first_rollout_reminder)
        streamed = (0,) if options.is_own else ()
        streams = LogStreams(cluster, streamed, position.cursors, self.cache.wake, Replica.noun)
        super().__init__(self.cache, streams, self.reporter, options.seconds)
        self._ref = ref
        self._options = options
        self._streamed: dict[str, Replica] = {}
        self._seen: RolloutFailure | None = None

    async def reconcile(self) -> None:
        ref = self._ref
        state = await read_state(self.cluster, ref, math.inf)
        if self._options.until_gone:
            if not (going := await terminating_objects(self.cluster, ref, state, math.inf)):
                self._end(None)
            for item in (each for each in going if each["kind"] == SERVICES.kind):
                self.cache.add(SERVICES, item["metadata"]["name"])
        elif state and not state.is_leaving:
            await self._reconcile_deployment(state)
        elif ref.rollout or self.reporter.uid:
            self._lost("Deleted", f"The Deployment {ref.name} was deleted before it had rolled out.")
        else:
            self.reporter.report_facts(
                {"absent": f"There is no Deployment {ref.namespace}/{ref.name}. Waiting for it."}
            )

    async def _reconcile_deployment(self, state: DeploymentState) -> None:
        rollout, own = state.history.in_progress, self._ref.rollout
        if verdict := state.history.result_of(own or self.reporter.uid):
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
        warnings = await shown_warnings(self.cluster, state, list(self.cache.warnings.values()))
        diagnosis, now = Diagnosis(state, warnings), time.time()
        self._stream(state, rollout)
        fault = diagnosis.next_fault(rollout, self.first_seen, now)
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
            ({count: count} if state.new_ready or not self._options.is_own else {})
            | first
            | messages_by_key(diagnosis.wait_reasons())
        )
        self.reporter.uid = rollout.id if rollout else state.deployment["metadata"]["uid"]
        self.reporter.report_facts(facts)
        since = rollout.started_at if rollout else self.first_seen.since("waiting", True, now)
        self.reporter.remind(since, now, diagnosis.describe_wait)
        self.wake_by(self.reporter.reminder.at, fault.at if fault else math.inf)

    async def _keep(self, state: DeploymentState) -> None:
        try:
            await finish.promote(self.cluster, self._ref)
        except SpecError as refusal:
            await self._fail(state, Fault(0, "Refused", str(refusal)))
        else:
            await self.reconcile()

    def _stream(self, state: DeploymentState, rollout: Rollout | None) -> None:
        """Not a pod from before the rollout, which may have a month of log."""
        if not (self._options.is_own and rollout):
            return
        now = {each.uid: each for each in state.new_pods[:1] if each.created_at >= rollout.started_at}
        self._streamed = {uid: replace(each, gone=True) for uid, each in self._streamed.items()} | now
        self.streams.update(self._streamed.values())

    async def _fail(self, state: DeploymentState, fault: Fault) -> None:
        """The lines come first: a rollback removes the pod, and the Secrets whose values they must hide."""
        replica, summary = fault.replica, f"The rollout of {state.name} failed: {fault.cause.rstrip('.')}."
        lines = await self._last_lines(replica, fault.container) if replica else []
        self._seen = RolloutFailure(summary, fault.reason, replica.name if replica else None, lines)
        if not self._ref.rollout:
            self._end(state.summary(), self._seen)
            return
        try:
            told = await finish.fail_rollout(self.cluster, self._ref, self._seen)
        except KonduktorError as error:
            error.args = (f"{summary} It could not be rolled back. {error}",)
            raise
        if told:
            await finish.finalize(self.cluster, self._ref)
            self._end(None, told)
        else:  # Another follower has ended it.
            await self.reconcile()

    async def _last_lines(self, replica: Replica, container: str | None) -> list[str]:
        source = replica.log_source(container)
        lines = await last_lines_of(self.cluster, source)
        return lines or self.streams.last_lines(replica, container)

    async def _report(self, state: DeploymentState, verdict: RolloutResult) -> None:
        if self._ref.rollout:
            await finish.finalize(self.cluster, self._ref)
        if verdict.failure:
            streamed = [self.streams.last_lines(each) for each in self._streamed.values()]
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
        if self._ref.rollout and not self._options.is_own:
            self._end(summary)
        else:
            await self._await_address(state, summary, verdict.at + (verdict.timeout or math.inf))

    async def _await_address(self, state: DeploymentState, summary: DeploymentSummary, until: float) -> None:
        endpoint = await endpoint_of(self.cluster, state, math.inf)
        if not endpoint.awaited:
            self._end(replace(summary, endpoint=endpoint.url))
        elif time.time() >= until:
            cause = f"{state.name} serves, but its Service got no address within startup_timeout."
            remedy = f"`kubectl describe service {endpoint.awaited}` may say why."
            self._end(summary, RolloutFailure(f"{cause} {remedy}", "NoAddress"))
        else:
            self.cache.add(SERVICES, endpoint.awaited)
            self.reporter.report_facts(
                {"address": f"Its pods are ready. Waiting for the address of the Service {endpoint.awaited}."}
            )
            self.wake_by(until)

    def _lost(self, reason: str, summary: str) -> None:
        told = f"{summary} {WHO_REMOVES}" if self._options.is_own else summary
        self._end(None, self._seen or RolloutFailure(told, reason))

    def _end(self, summary: DeploymentSummary | None, failure: RolloutFailure | None = None) -> None:
        ref = self._ref
        self.outcome = RolloutOutcome(
            summary or DeploymentSummary(ref.name, ref.namespace), ref.rollout, failure
        )
