"""Follow a Deployment's rollout, and promote it or roll it back.

Unlike the monitor of a job, this one also finishes the rollout, since a rollback must not wait for a worker.
"""

import math
import time
from dataclasses import dataclass, field, replace

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.kube import locations
from airflow_provider_konduktor._core.kube.locations import Location
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.monitor.events import LogPosition
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.monitor.loop import Monitor
from airflow_provider_konduktor._core.monitor.lost_nodes import LostNodeDetector
from airflow_provider_konduktor._core.monitor.reporter import Reporter
from airflow_provider_konduktor._core.pods.log_tail import read_last_lines
from airflow_provider_konduktor._core.pods.wait_reasons import messages_by_key
from airflow_provider_konduktor._core.serving import canary_traffic, finish, lookup, outcome, unblock
from airflow_provider_konduktor._core.serving.acceptance import NotAccepted
from airflow_provider_konduktor._core.serving.cache import SERVICES, DeploymentCache
from airflow_provider_konduktor._core.serving.diagnosis import Diagnosis, Fault, masked_warnings
from airflow_provider_konduktor._core.serving.endpoints import find_endpoint
from airflow_provider_konduktor._core.serving.history import Rollout, RolloutResult
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutFailure, RolloutRef
from airflow_provider_konduktor._core.serving.recreate import pass_lost_pods
from airflow_provider_konduktor._core.serving.replica import Replica
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import KonduktorError, SpecError

REMOVED_HINT = "If it was a first version and failed, a waiting run may have removed it and logged the cause."


@dataclass(frozen=True)
class RolloutMonitorOptions:
    """Says how to follow a Deployment.

    Attributes:
        is_own: Whether the caller started the rollout. If so, the monitor streams a new pod's log, and waits
            for the Service's address.
        until_gone: Wait only until a Deployment or a Service that is being deleted is gone.
        seconds: How long to follow. After that the events end with no outcome. 0 reconciles once.
        position: Where an earlier monitor stopped.
        known_location: A record that the caller has found to be stale. Any other that puts a missing
            Deployment in another cluster ends the wait, as if it had been deleted.
    """

    is_own: bool = False
    until_gone: bool = False
    seconds: float | None = None
    position: LogPosition = field(default_factory=LogPosition)
    known_location: Location | None = None


class RolloutMonitor(Monitor[outcome.RolloutOutcome]):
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
        self._lost_nodes = LostNodeDetector(cluster)
        self._streamed: dict[str, Replica] = {}
        # This is the failure that this monitor found itself. Unlike a stored result, it has the pod's lines.
        self._failure: RolloutFailure | None = None

    async def reconcile(self) -> None:
        ref = self._ref
        state = await lookup.read_state(self.cluster, ref, math.inf)
        if self._options.until_gone:
            terminating = await lookup.terminating_objects(self.cluster, ref, state, math.inf)
            if not terminating:
                self._end(None)
            for item in terminating:
                if item["kind"] == SERVICES.kind:
                    self.cache.add(SERVICES, item["metadata"]["name"])
        elif state and not state.is_terminating:
            await self._reconcile_deployment(state)
        elif ref.rollout or self.reporter.uid or await self._is_in_another_cluster():
            self._end_as_lost("Deleted", f"The Deployment {ref.name} was deleted before it had rolled out.")
        else:
            absent = f"There is no Deployment {ref.namespace}/{ref.name}. Waiting for it."
            self.reporter.report_facts({"absent": absent})
            self.wake_by(time.time() + timings.absent_server_poll_interval)

    async def _is_in_another_cluster(self) -> bool:
        location = await locations.read(self.cluster, [self._ref.namespace], "Deployment", self._ref.name)
        return bool(location and location.uid and location != self._options.known_location)

    async def _reconcile_deployment(self, state: DeploymentState) -> None:
        rollout, rollout_id = state.history.in_progress, self._ref.rollout
        if result := state.history.result_of(rollout_id or self.reporter.uid):
            await self._report_result(state, result)
        elif rollout_id and not (rollout and rollout.id == rollout_id):
            self._end_as_lost("Replaced", f"{state.name} was replaced, and has no record of this rollout.")
        elif rollout and rollout_id and state.was_edited:
            await self._fail(state, Fault(0, "Replaced", "its template is not the one that was applied."))
        elif rollout and rollout_id and (cause := await self._why_canary_ended(state, rollout)):
            await self._fail(state, Fault(0, "Aborted", f"it was aborted, because {cause}"))
        elif not (state.has_served if rollout_id else state.rolled_out):
            await self._check_progress(state, rollout)
        elif rollout_id:
            self._update_streams(state, rollout)
            await self._promote(state)
        else:
            await self._await_address(state, state.summary(), math.inf)

    async def _why_canary_ended(self, state: DeploymentState, rollout: Rollout) -> str | None:
        if not (stable := state.stable_ref):
            return None
        record = (await lookup.read_history(self.cluster, stable)).canary(rollout.id)
        if record is None:
            return f"{stable.name} was deleted"
        return None if record.state == "open" else record.cause

    async def _check_progress(self, state: DeploymentState, rollout: Rollout | None) -> None:
        """Fail the rollout if a fault is due, and otherwise report what it waits for."""
        warnings = await masked_warnings(self.cluster, state, list(self.cache.warnings.values()))
        diagnosis = Diagnosis(state, warnings)
        now = time.time()
        self._update_streams(state, rollout)
        fault = diagnosis.next_fault(rollout, self.first_seen, now)
        if fault and fault.at <= now:
            await self._fail(state, fault)
            return
        count = f"{state.new_ready} of {state.replicas} new pods are ready."
        facts = {count: count} if state.new_ready or not self._options.is_own else {}
        for replica in self._streamed.values():
            if replica.node and not replica.gone:
                facts[replica.name] = f"Replica 0 is the pod {replica.name}, on node {replica.node}."
        if self._ref.rollout:
            facts |= await pass_lost_pods(self.cluster, self._ref, state, self._lost_nodes)
            self.wake_by(self._lost_nodes.wake_at)
        if self._ref.rollout and rollout:
            facts |= await self._advance(state, rollout, now)
        if rollout and rollout.terms.watch_seconds and state.new_ready:
            watch = duration(state.deployment["spec"].get("minReadySeconds", 0))
            facts["watch"] = f"Each new pod is watched until it has stayed ready for {watch}."
        self.reporter.uid = rollout.id if rollout else state.deployment["metadata"]["uid"]
        self.reporter.report_facts(facts | messages_by_key(diagnosis.wait_reasons()))
        since = rollout.started_at if rollout else self.first_seen.since("waiting", True, now)
        self.reporter.remind(since, now, diagnosis.describe_wait)
        self.wake_by(self.reporter.reminder.at, fault.at if fault else math.inf)

    async def _advance(self, state: DeploymentState, rollout: Rollout, now: float) -> dict[str, str]:
        """Make the writes that a rollout in progress needs, and return facts for the log."""
        facts = {}
        await unblock.hold_one_pod(self.cluster, state, rollout)
        if await unblock.make_room_for_promotion(self.cluster, state, rollout):
            facts["room"] = (
                "There is no room for a new pod beside the canary, so the canary's pods are stopped."
            )
        else:
            self.wake_by(await unblock.make_room_among_old_pods(self.cluster, state, rollout, now))
        if state.stable_ref and state.new_pods and state.new_ready >= state.replicas:
            at = max(pod.ready_at or 0 for pod in state.new_pods) + timings.endpoints_lag
            if now < at:
                self.wake_by(at)
            else:
                await canary_traffic.add_weight(self.cluster, state)
        self.wake_by(await unblock.retry_refused_pods(self.cluster, state, rollout, now))
        return facts

    async def _promote(self, state: DeploymentState) -> None:
        try:
            await finish.promote(self.cluster, self._ref)
        except NotAccepted as error:
            now = time.time()
            since = self.first_seen.since("acceptance", True, now) or now
            if error.is_final or now >= since + timings.acceptance_timeout:
                await self._fail(state, Fault(0, "NotAccepted", str(error)))
            else:
                self.reporter.report_facts({str(error): f"Its pods are ready. {error} Waiting for that."})
                self.wake_by(now + timings.acceptance_poll_interval)
        except SpecError as error:
            await self._fail(state, Fault(0, "Refused", str(error)))
        else:
            await self.reconcile()

    def _update_streams(self, state: DeploymentState, rollout: Rollout | None) -> None:
        """Stream the oldest new pod, unless it predates the rollout and so may have a month of log."""
        if not (self._options.is_own and rollout):
            return
        current = {pod.uid: pod for pod in state.new_pods[:1] if pod.created_at >= rollout.started_at}
        self._streamed = {uid: replace(pod, gone=True) for uid, pod in self._streamed.items()} | current
        self.streams.update(self._streamed.values())

    async def _fail(self, state: DeploymentState, fault: Fault) -> None:
        replica = fault.replica
        summary = f"The rollout of {state.name} failed: {fault.cause.rstrip('.')}."
        lines: list[str] = []
        # Read the log first. A rollback deletes the pod, and the Secrets whose values have to be masked.
        if replica:
            fetched = await read_last_lines(self.cluster, replica.log_source(fault.container))
            lines = fetched or self.streams.last_lines(replica, fault.container)
        self._failure = RolloutFailure(summary, fault.reason, replica.name if replica else None, lines)
        if not self._ref.rollout:
            self._end(state.summary(), self._failure)
            return
        try:
            failure = await finish.fail_rollout(self.cluster, self._ref, self._failure)
        except KonduktorError as error:
            error.args = (f"{summary} It could not be rolled back. {error}",)
            raise
        if failure:
            await finish.finalize(self.cluster, self._ref)
            self._end(None, failure)
        else:  # Another monitor has already ended the rollout.
            await self.reconcile()

    async def _report_result(self, state: DeploymentState, result: RolloutResult) -> None:
        """End the wait with a result that is stored on the Deployment."""
        if self._ref.rollout:
            await finish.finalize(self.cluster, self._ref)
        if result.failure:
            streamed = [self.streams.last_lines(replica) for replica in self._streamed.values()]
            seen = self._failure or RolloutFailure("", "", last_lines=streamed[-1] if streamed else [])
            failure = RolloutFailure(
                result.failure, result.reason, seen.pod, seen.last_lines, result.rolled_back
            )
            self._end(None, failure)
            return
        summary = replace(
            state.summary(), revision=result.revision, metadata=result.metadata, rolled_out=True
        )
        if self._ref.rollout and not self._options.is_own:
            self._end(summary)
        else:
            await self._await_address(state, summary, result.at + (result.timeout or math.inf))

    async def _await_address(self, state: DeploymentState, summary: DeploymentSummary, until: float) -> None:
        endpoint = await find_endpoint(self.cluster, state, math.inf)
        if endpoint.pending_route:
            now = time.time()
            since = self.first_seen.since("route", True, now) or now
            if now >= since + timings.acceptance_timeout:
                self._end(
                    summary, RolloutFailure(f"{state.name} serves. {endpoint.pending_route}", "NoAddress")
                )
            else:
                self.reporter.report_facts({"route": f"{endpoint.pending_route} Waiting for that."})
                self.wake_by(now + timings.acceptance_poll_interval)
        elif not (service := endpoint.pending_service):
            self._end(replace(summary, endpoint=endpoint.url))
        elif time.time() >= until:
            cause = f"{state.name} serves, but its Service got no address within startup_timeout."
            hint = f"`kubectl describe service {service}` may say why."
            self._end(summary, RolloutFailure(f"{cause} {hint}", "NoAddress"))
        else:
            self.cache.add(SERVICES, service)
            waiting = f"Its pods are ready. Waiting for the address of the Service {service}."
            self.reporter.report_facts({"address": waiting})
            self.wake_by(until)

    def _end_as_lost(self, reason: str, summary: str) -> None:
        """End the wait for a rollout that has disappeared from the cluster."""
        summary = f"{summary} {REMOVED_HINT}" if self._options.is_own else summary
        self._end(None, self._failure or RolloutFailure(summary, reason))

    def _end(self, summary: DeploymentSummary | None, failure: RolloutFailure | None = None) -> None:
        summary = summary or DeploymentSummary(self._ref.name, self._ref.namespace)
        self.outcome = outcome.RolloutOutcome(summary, self._ref.rollout, failure)
