"""Decide whether a job needs a new JobSet: for a lost node, for a bad one, or because it has no room."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.jobs.recovery import blame, cluster_nodes, decisions
from airflow_provider_konduktor._core.jobs.status import node_failures
from airflow_provider_konduktor._core.jobs.status.node_failures import CANNOT_START, NodeFailure
from airflow_provider_konduktor._core.jobs.status.outcome import FAILED
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.avoided_nodes import AvoidedNodes
from airflow_provider_konduktor._core.manifests.shared_storage import claims_deleted_with
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.monitor.lost_nodes import LostNodeDetector
from airflow_provider_konduktor._core.timings import timings

T = TypeVar("T")


class FaultDetector:
    """Watches one job for faults of its nodes. It reads from the cluster, and changes nothing.

    Attributes:
        facts: Sentences for the log about what the job's state does not show, by key.
        failures: The failures that point at a node, over all attempts and earlier tries.
        wake_at: When to look at the job again.
    """

    def __init__(self, client: Client) -> None:
        self.facts: dict[str, str] = {}
        self.failures: tuple[NodeFailure, ...] = ()
        self.wake_at = math.inf
        self._client = client
        self._detector = LostNodeDetector(client)
        self._first_seen = FirstSeen()
        # When most nodes were last seen to be silent, and how many.
        self._widespread: tuple[cluster_nodes.Silence, float] | None = None
        # The answers of the cluster that are not asked for at every step, with when each expires.
        self._answers: dict[str, tuple[float, object]] = {}

    def observe(self, state: JobState, last_lines: Mapping[str, list[str]]) -> None:
        """Begin a step. `last_lines` has the end of each failed pod's log, by the pod's UID."""
        self.facts, self.wake_at = {}, math.inf
        stored = node_failures.stored_failures(state.jobset)
        self.failures = node_failures.combined(*stored, *blame.ended_failures(state, last_lines))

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

    async def decide(self, state: JobState) -> Replacement | None:
        """Return the replacement that the job needs now, or None."""
        now = time.time()
        if ended := decisions.ended_with_their_nodes(state):
            return decisions.for_lost_nodes(state, {rank.node or "": now for rank in ended})
        lost = await self.lost_nodes(state, state.all_ranks)
        if state.has_ended and state.draining and state.draining.entries:
            return replace(state.draining, waits_for=())
        if state.phase == FAILED:
            can_replace = lost and not claims_deleted_with(state.jobset)
            return decisions.for_lost_nodes(state, lost) if can_replace else None
        if state.items and (lost or state.draining):
            return self._for_queue(state, lost, state.draining or decisions.for_lost_nodes(state, lost))
        if lost:
            return decisions.for_lost_nodes(state, lost)
        if replacement := await self._for_bad_nodes(state, now):
            return decisions.after_draining(state, replacement) if state.items else replacement
        if (due := decisions.podless_until(state)) <= now:
            return decisions.for_no_pods(state)
        self._wake_by(due)
        return await self._for_no_room(state, now)

    def _for_queue(self, state: JobState, lost: dict[str, float], planned: Replacement) -> Replacement | None:
        """Return the replacement of a work queue, but only once that would interrupt no item."""
        live = [rank for rank in state.live_pods if rank.node]
        busy = [rank for rank in live if rank.node not in lost]
        if planned.waits_for:  # The pods that have started since then are only waiting.
            busy = [rank for rank in busy if rank.uid in planned.waits_for]
        planned = decisions.with_lost_nodes(state, planned, lost)
        if not busy:
            return replace(planned, waits_for=())
        if state.draining:
            return None
        # A pod on a lost node keeps its place in the Job's parallelism. If that halves it, do not wait long.
        if 2 * (len(live) - len(busy)) >= state.size:
            return decisions.after_draining(state, planned)
        then = "The other items go on, and those that are affected run again afterwards."
        self.facts[f"lost {' '.join(sorted(lost))}"] = f"{planned.cause} {then}"
        return None

    async def lost_nodes(self, state: JobState, pods: list[Rank]) -> dict[str, float]:
        """Return the lost nodes of these pods, or none while most of the cluster is silent."""
        now = time.time()
        # A pod's phase becomes Failed some seconds after its container has exited.
        has_crashed = not state.items and any(
            rank.main_terminated.get("exitCode") for rank in state.newest_by_rank.values()
        )
        stopping_at = self._first_seen.since("stopping", state.is_stopping or has_crashed, now) or math.inf
        suspect_all_at = min(stopping_at + timings.pod_stop_time, state.peer_silent_since or math.inf)
        lost = await self._detector.check(pods, 0 if state.phase == FAILED else suspect_all_at)
        self._wake_by(self._detector.wake_at)
        if not lost or time.time() >= (until := min(lost.values()) + timings.widespread_silence_timeout):
            return lost
        measure = partial(
            cluster_nodes.measure_silence, self._client, state, self._detector, min(lost.values())
        )
        silence = await self._ask(f"silence {sorted(lost)}", measure)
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
        if not (new and is_needed and (stuck or has_just_restarted or state.items)):
            return None
        if not await self._ask(
            f"others {sorted(bad)}", partial(cluster_nodes.has_other_nodes, self._client, bad)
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
        is_coming = partial(cluster_nodes.is_node_coming, self._client, state.ref.namespace, pods)
        if await self._ask(f"coming {pods[0].uid}", is_coming):
            return None
        return decisions.for_no_room(state, pods[0], now)

    async def _ask(self, key: str, read: Callable[[], Awaitable[T]]) -> T:
        """Return what `read` returns, or returned a moment ago."""
        now = time.time()
        self._answers = {name: entry for name, entry in self._answers.items() if entry[0] > now}
        if key not in self._answers:
            self._answers[key] = now + timings.cluster_answer_lifetime, await read()
        return cast(T, self._answers[key][1])

    def _wake_by(self, at: float) -> None:
        self.wake_at = min(self.wake_at, at)
