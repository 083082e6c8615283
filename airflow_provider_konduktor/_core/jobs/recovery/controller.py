"""Decide when a job needs a new JobSet, and carry the replacement out. `JobMonitor` calls this at each step.

A replacement first suspends the old JobSet, and waits for the pods on the nodes that answer. So those pods
get their grace period, and the job keeps a JobSet while it waits for room or for a lost pod.
"""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TypeVar, cast

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.jobs.actions import replace as swap
from airflow_provider_konduktor._core.jobs.actions import suspension
from airflow_provider_konduktor._core.jobs.cache import JobCache
from airflow_provider_konduktor._core.jobs.recovery import blame, cluster_nodes, decisions
from airflow_provider_konduktor._core.jobs.recovery.queue_progress import queue_progress
from airflow_provider_konduktor._core.jobs.recovery.successor import successor
from airflow_provider_konduktor._core.jobs.status import node_failures
from airflow_provider_konduktor._core.jobs.status.node_failures import CANNOT_START, NodeFailure
from airflow_provider_konduktor._core.jobs.status.outcome import COMPLETED, DELETED, FAILED
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.state import SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.work_queue import QueueProgress
from airflow_provider_konduktor._core.kube.errors import ApiError, ignore_status
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.avoided_nodes import AvoidedNodes
from airflow_provider_konduktor._core.manifests.identity import REPLACEMENT_ANNOTATION
from airflow_provider_konduktor._core.manifests.shared_storage import claims_deleted_with
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.monitor.lost_nodes import LostNodeDetector
from airflow_provider_konduktor._core.timings import timings

T = TypeVar("T")
ReadResult = Callable[[JobState], Awaitable[object]]


class Recovery:
    """Recovers one job. `last_lines` is the monitor's, with the end of each failed pod's log by its UID.

    Attributes:
        facts: Sentences for the log about what the job's state does not show, by key.
        failures: The failures that point at a node, over all attempts and earlier tries.
        wake_at: When `reconcile` should next be called.
    """

    def __init__(self, cache: JobCache, last_lines: Mapping[str, list[str]], read_result: ReadResult) -> None:
        self.facts: dict[str, str] = {}
        self.failures: tuple[NodeFailure, ...] = ()
        self.wake_at = math.inf
        self._cache = cache
        self._cluster = cache.cluster
        self._last_lines = last_lines
        self._read_result = read_result
        self._detector = LostNodeDetector(cache.cluster)
        self._first_seen = FirstSeen()
        self._widespread: tuple[cluster_nodes.Silence, float] | None = None
        # The answers of the cluster that are not asked for at every step, with when each expires.
        self._answers: dict[str, tuple[float, object]] = {}
        # The UIDs of the JobSets that this monitor has suspended.
        self._suspended: set[str] = set()

    @property
    def has_silent_nodes(self) -> bool:
        return bool(self._detector.silent_since)

    def may_excuse_failure(self, state: JobState) -> bool:
        """Return whether the JobSet has failed while a node is silent that may yet turn out to be lost.

        One Job of a user's own JobSet can fail the JobSet by crashing, before another Job's node is missed.
        """
        is_open = state.phase == FAILED and self.has_silent_nodes
        since = self._first_seen.since("failed", is_open, time.time())
        return bool(since and time.time() < since + timings.unready_node_silence + timings.node_marks_spread)

    async def reconcile(self, state: JobState) -> bool:
        """Take the next step, and return whether that has made `state` out of date."""
        self.facts, self.wake_at = {}, math.inf
        if swap.is_staged(state.jobset) and await swap.resume(self._cluster, state.ref):
            await self._cache.refresh_jobset()
            return True
        stored = node_failures.stored_failures(state.jobset)
        self.failures = node_failures.combined(*stored, *blame.ended_failures(state, self._last_lines))
        if state.phase == DELETED or state.end_condition.get("type") == COMPLETED:
            return False
        if state.replacement:
            return await self._carry_out(state, state.replacement)
        if state.phase != SUSPENDED and await self._decide(state):
            # A watch can lag, so the decision is made again from a direct read.
            fresh = await self._read_again(state)
            if fresh and not fresh.replacement and (replacement := await self._decide(fresh)):
                await self._store(fresh, replacement)
            return True
        if self.failures != stored and not state.is_over:
            await self._annotate(state, node_failures.as_annotation(self.failures))
            return True
        return False

    async def _decide(self, state: JobState) -> Replacement | None:
        now = time.time()
        if ended := decisions.ended_with_their_nodes(state):
            return decisions.for_lost_nodes(state, {rank.node or "": now for rank in ended})
        lost = await self._lost_nodes(state, state.all_ranks)
        if state.phase == FAILED:
            return (
                decisions.for_lost_nodes(state, lost)
                if lost and not claims_deleted_with(state.jobset)
                else None
            )
        if state.is_work_queue and (lost or state.draining):
            return self._for_queue(state, lost, state.draining or decisions.for_lost_nodes(state, lost))
        if lost:
            return decisions.for_lost_nodes(state, lost)
        if replacement := await self._for_bad_nodes(state, now):
            return replace(replacement, drains=state.is_work_queue)
        if (due := decisions.podless_until(state)) <= now:
            return decisions.for_no_pods(state)
        self._wake_by(due)
        return await self._for_no_room(state, now)

    def _for_queue(self, state: JobState, lost: dict[str, float], planned: Replacement) -> Replacement | None:
        """Return the replacement of a work queue, but only once that would interrupt no item."""
        live = [rank for rank in state.ranks if rank.node and not (rank.has_ended or rank.gone)]
        busy = [rank for rank in live if rank.node not in lost]
        if state.draining:  # The pods that have started since then are only waiting.
            busy = [rank for rank in busy if rank.phase != "Pending" and rank.active_at < planned.not_before]
        planned = decisions.with_lost_nodes(state, planned, lost)
        if not busy:
            return replace(planned, drains=False)
        self.facts[f"lost {' '.join(sorted(lost))}"] = (
            f"{planned.cause} The other items go on, and those that are affected run again afterwards."
        )
        # A pod on a lost node keeps its place in the Job's parallelism. If that halves it, do not wait long.
        is_slow = 2 * (len(live) - len(busy)) >= state.size
        return replace(planned, drains=True) if is_slow and not state.draining else None

    async def _lost_nodes(self, state: JobState, pods: list[Rank]) -> dict[str, float]:
        """Return the lost nodes of these pods, or none while most of the cluster is silent."""
        now = time.time()
        stopping_at = self._first_seen.since("stopping", state.is_stopping, now) or math.inf
        suspect_all_at = min(stopping_at + timings.pod_stop_time, state.peer_silent_since or math.inf)
        lost = await self._detector.check(pods, 0 if state.phase == FAILED else suspect_all_at)
        self._wake_by(self._detector.wake_at)
        if not lost or time.time() >= (until := min(lost.values()) + timings.widespread_silence_timeout):
            return lost
        silence = await self._ask(
            f"silence {sorted(lost)}",
            lambda: cluster_nodes.measure_silence(
                self._cluster, state.ref.namespace, self._detector, min(lost.values())
            ),
        )
        if silence.is_widespread:
            self._widespread = silence, time.time()
        # The nodes also come back one by one, and the last of them must not look like a single loss.
        if not self._widespread or time.time() > self._widespread[1] + timings.unready_node_silence:
            return lost
        silence = self._widespread[0]
        self.facts["widespread silence"] = (
            f"{silence.silent} of {silence.total} nodes went silent together, so the fault may be in the "
            "control plane or its network. The job is left as it is for up to "
            f"{duration(timings.widespread_silence_timeout)}."
        )
        self._wake_by(until)
        return {}

    async def _for_bad_nodes(self, state: JobState, now: float) -> Replacement | None:
        if claims_deleted_with(state.jobset):
            return None
        stuck = ""
        for at, rank, message in blame.stuck_pods(state):
            if now < at:
                self._wake_by(at)
            elif rank.node:
                self.failures = node_failures.combined(
                    *self.failures, NodeFailure(rank.uid, rank.node, CANNOT_START)
                )
                stuck = f"{message.rstrip('.')}."
        avoided = AvoidedNodes.of(state.jobset)
        bad = node_failures.bad_nodes(self.failures)
        new = {node: why for node, why in bad.items() if node not in (*avoided.bad, *avoided.last_resort)}
        began = min((rank.created_at for rank in state.ranks), default=now)
        has_just_restarted = (
            state.own_restarts and not state.is_stopping and now < began + timings.attempt_start
        )
        # A replacement gives up the job's quota in Kueue, so a queued job waits to see where its pods go.
        is_needed = not state.queue or any(rank.node in new for rank in state.ranks)
        if not (new and is_needed and (stuck or has_just_restarted or state.is_work_queue)):
            return None
        if not await self._ask(
            f"others {sorted(bad)}", lambda: cluster_nodes.has_other_nodes(self._cluster, bad)
        ):
            return None
        return decisions.for_bad_nodes(state, new, now, stuck)

    async def _for_no_room(self, state: JobState, now: float) -> Replacement | None:
        if not (pods := decisions.unschedulable_after_restart(state)):
            return None
        if now < (due := pods[0].created_at + timings.scale_up_reaction):
            self._wake_by(due)
            return None
        self._wake_by(now + timings.cluster_answer_lifetime)
        namespace = state.ref.namespace
        if await self._ask(
            f"coming {pods[0].uid}", lambda: cluster_nodes.is_node_coming(self._cluster, namespace, pods)
        ):
            return None
        return decisions.for_no_room(state, pods[0], now)

    async def _carry_out(self, state: JobState, replacement: Replacement) -> bool:
        if state.is_gone:
            return False  # The monitor looks for the next JobSet.
        if self._must_wait(state, replacement):
            await self._suspend(state)
            if lost := await self._lost_nodes(state, self._stopping_pods(state, replacement)):
                cause = f"{replacement.cause} {decisions.describe_loss(state, lost)}"
                await self._store(
                    state, decisions.with_lost_nodes(state, replace(replacement, cause=cause), lost)
                )
            return bool(lost)
        fresh = await self._read_again(state)
        if not (fresh and fresh.replacement) or self._must_wait(fresh, fresh.replacement):
            return True
        if claims_deleted_with(fresh.jobset):
            await self._resume_in_place(fresh)
            return True
        workload = await suspension.find_workload(self._cluster, fresh)
        queue = await self._queue_progress(fresh) if fresh.is_work_queue else None
        if queue and not queue.items:  # The lost node came back, and finished its items.
            await self._resume_in_place(fresh)
            return True
        if queue:
            await self._set_paused(fresh, None)
        await swap.replace(self._cluster, fresh.jobset, successor(fresh, fresh.replacement, workload, queue))
        await self._cache.refresh_jobset()
        return True

    def _must_wait(self, state: JobState, replacement: Replacement) -> bool:
        if time.time() < replacement.not_before:
            self._wake_by(replacement.not_before)
            return True
        # The controller of a JobSet that is not suspended may create its Jobs again just as it is deleted.
        is_open = not (state.has_ended or condition(state.jobset, SUSPENDED).get("status") == "True")
        since = self._first_seen.since("suspending", is_open, time.time())
        if since and time.time() < (until := since + timings.suspend_confirm_timeout):
            self._wake_by(until)
            return True
        return bool(self._stopping_pods(state, replacement) or state.lost_pods_to_wait_for)

    @staticmethod
    def _stopping_pods(state: JobState, replacement: Replacement) -> list[Rank]:
        live = (rank for rank in state.all_ranks if not (rank.has_ended or rank.gone))
        return [rank for rank in live if rank.node not in replacement.lost_nodes]

    async def _suspend(self, state: JobState) -> None:
        if state.jobset_uid not in self._suspended and not state.has_ended:
            with ignore_status(404, 409):  # Another monitor has already replaced it.
                await suspension.set_active(self._cluster, state, active=False)
            self._suspended.add(state.jobset_uid)

    async def _resume_in_place(self, state: JobState) -> None:
        """Go on with the same JobSet, now that none of its pods is stuck."""
        self._suspended.discard(state.jobset_uid)
        if not state.has_ended:
            await suspension.set_active(self._cluster, state, active=True)
        await self._cache.refresh_jobset()
        await self._annotate(self._cache.state() or state, {REPLACEMENT_ANNOTATION: None})

    async def _queue_progress(self, state: JobState) -> QueueProgress:
        with suppress(ValueError, ApiError, TimeoutError):
            async with asyncio.timeout(timings.log_tail_retry_timeout):
                return queue_progress(state, self._last_lines, True, await self._read_result(state))
        return queue_progress(state, self._last_lines, False, None)

    async def _set_paused(self, state: JobState, value: str | None) -> None:
        """Add or remove the file that makes a work queue's new pods wait."""
        name = conventions.scripts_secret(state.ref.name)
        with ignore_status(404):
            await self._cluster.patch("Secret", state.ref.namespace, name, {"data": {"paused": value}})

    async def _store(self, state: JobState, replacement: Replacement) -> None:
        if replacement.drains:
            # A pod that started before this cannot have seen the file, even if its node's clock is a little
            # off.
            replacement = replace(replacement, not_before=time.time() - 2)
            await self._set_paused(state, "")
        annotations = state.run_history.as_annotation() | node_failures.as_annotation(self.failures)
        await self._annotate(state, {**annotations, REPLACEMENT_ANNOTATION: json.dumps(asdict(replacement))})

    async def _annotate(self, state: JobState, annotations: Mapping[str, str | None]) -> None:
        """Change the JobSet's annotations, unless it has changed since `state`.

        The next step then tries again.
        """
        version = state.jobset["metadata"]["resourceVersion"]
        patch = {"metadata": {"resourceVersion": version, "annotations": annotations}}
        with ignore_status(404, 409):
            await self._cluster.patch("JobSet", state.ref.namespace, state.ref.name, patch)
        await self._cache.refresh_jobset()

    async def _read_again(self, state: JobState) -> JobState | None:
        """Return the state from a direct read, or None if it is no longer that of the same live JobSet."""
        await self._cache.refresh_jobset()
        await self._cache.refresh_pods()
        fresh = self._cache.state()
        is_same = fresh and fresh.jobset_uid == state.jobset_uid and not fresh.is_gone
        return fresh if is_same and fresh and fresh.phase != COMPLETED else None

    async def _ask(self, key: str, read: Callable[[], Awaitable[T]]) -> T:
        """Return what `read` returns, or returned a moment ago."""
        now = time.time()
        self._answers = {name: entry for name, entry in self._answers.items() if entry[0] > now}
        if key not in self._answers:
            self._answers[key] = now + timings.cluster_answer_lifetime, await read()
        return cast(T, self._answers[key][1])

    def _wake_by(self, at: float) -> None:
        self.wake_at = min(self.wake_at, at)
