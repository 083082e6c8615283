"""Carry out the replacement of a job's JobSet. `JobMonitor` calls this at each step.

A replacement first suspends the old JobSet, and waits for the pods on the nodes that answer. So those pods
get their grace period, and the job keeps a JobSet while it waits for room or for a lost pod.
"""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from airflow_provider_konduktor._core.jobs.actions import replace as replacing
from airflow_provider_konduktor._core.jobs.actions import suspension
from airflow_provider_konduktor._core.jobs.cache import JobCache
from airflow_provider_konduktor._core.jobs.recovery import decisions, fallback
from airflow_provider_konduktor._core.jobs.recovery.detection import FaultDetector
from airflow_provider_konduktor._core.jobs.recovery.fallback import LauncherRequest
from airflow_provider_konduktor._core.jobs.recovery.handover import Handover
from airflow_provider_konduktor._core.jobs.recovery.queue_progress import (
    queue_progress,
    read_completed_indexes,
)
from airflow_provider_konduktor._core.jobs.recovery.successor import successor
from airflow_provider_konduktor._core.jobs.status import node_failures
from airflow_provider_konduktor._core.jobs.status.fallback import (
    Need,
    Why,
    jobs_ahead,
    lacks_nodes_since,
    leaves_cluster,
    need_of,
)
from airflow_provider_konduktor._core.jobs.status.lost_pods import lost_pods_to_wait_for
from airflow_provider_konduktor._core.jobs.status.outcome import COMPLETED
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.state import SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.work_queue import QueueProgress
from airflow_provider_konduktor._core.kube.errors import ApiError, ignore_status
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.manifests import conventions, identity
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.shared_storage import claims_deleted_with
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.plan.ranking import choose
from airflow_provider_konduktor._core.timings import timings


@dataclass(frozen=True)
class Rights:
    """Says which jobs a monitor may move. See `JobMonitorOptions`."""

    owns: bool
    recovers: bool
    is_launcher: bool = False

    def cover(self, jobset: Object) -> bool:
        is_ours = identity.OWNER_LABEL in jobset["metadata"].get("labels", {})
        return is_ours and (self.owns or (self.recovers and not has_owning_task(jobset)))


def has_owning_task(jobset: Object) -> bool:
    """Return whether an Airflow task launched the job in order to wait for it."""
    labels = jobset["metadata"].get("labels", {})
    return identity.PREFIX + "task-id" in labels and identity.DETACHED_LABEL not in labels


class Recovery:
    """Recovers one job, or only follows its replacements if `rights` do not cover it.

    `last_lines` is the monitor's, with the end of each failed pod's log by its UID.

    Attributes:
        request: What the job's launcher has to do next, if this monitor is the launcher's.
    """

    def __init__(
        self,
        cache: JobCache,
        rights: Rights,
        last_lines: Mapping[str, list[str]],
        read_result: Callable[[JobState], Awaitable[object]],
        note: Callable[[str], None],
        queue_timeout: float | None,
    ) -> None:
        self.faults = FaultDetector(cache.cluster)
        self.rights = rights
        self.request: LauncherRequest | None = None
        self._cache = cache
        self._cluster = cache.cluster
        self._last_lines = last_lines
        self._read_result = read_result
        self._note = note
        self._first_seen = FirstSeen()
        self._wake_at = self._fallback_at = math.inf
        self._queue_timeout = queue_timeout
        # When this monitor last looked for a better entry, by the JobSet's UID and the reason.
        self._chose_at: dict[tuple[str, Why], float] = {}
        # The UID of the JobSet that this monitor last suspended, and of the one whose queue it last paused.
        self._suspended = self._paused = ""

    @property
    def wake_at(self) -> float:
        return min(self._wake_at, self._fallback_at, self.faults.wake_at)

    async def awaits_successor(self, state: JobState | None) -> bool:
        """Return whether the job's JobSet is missing only because it is being replaced.

        If so, this also tries to create the next, and `wake_at` says when to look again.
        """
        ref, may_write = self._cache.ref, self.rights.owns or self.rights.recovers
        if not (state.is_gone and state.replacement if state else ref.uid):
            return False
        is_staged = await replacing.is_between_jobsets(self._cluster, ref)
        if is_staged and may_write:
            await self._unless_forbidden(replacing.resume(self._cluster, ref))
        await self._cache.refresh_jobset()
        now = time.time()
        # A monitor that may not read Secrets cannot tell a replacement from a stop, and gives it some time.
        since = self._first_seen.since("no successor", bool(state) and is_staged is None, now)
        is_coming = is_staged or (since and now < since + timings.successor_timeout)
        is_there = (fresh := self._cache.state()) is not None and not fresh.is_gone
        if not (is_coming or is_there):
            self._cache.abandon_replacement()
        self.faults.wake_at = self._fallback_at = math.inf
        self._wake_at = now + timings.successor_poll_interval if is_coming and not is_there else 0
        return bool(is_coming or state or is_there)

    async def reconcile(self, state: JobState) -> bool:
        """Take the next step, and return whether that has made `state` out of date."""
        self._wake_at = self._fallback_at = math.inf
        return self.rights.cover(state.jobset) and await self._unless_forbidden(self._step(state))

    async def _unless_forbidden(self, step: Awaitable[bool]) -> bool:
        """Take a step. A sensor or a hook may have a Role that only reads, and then only follows the job."""
        try:
            return await step
        except ApiError as error:
            if error.status != 403 or self.rights.owns:
                raise
            self.rights, self.faults = Rights(owns=False, recovers=False), FaultDetector(self._cluster)
            self._note(f"The job cannot be moved to other nodes from here. {error}")
            return False

    async def _step(self, state: JobState) -> bool:
        self.faults.observe(state, self._last_lines)
        if replacing.is_staged(state.jobset) and await replacing.resume(self._cluster, state.ref):
            await self._cache.refresh_jobset()
            return True
        if (need := need_of(state)) and await self._fall_back(state, need):
            return True
        is_done = state.end_condition.get("type") == COMPLETED and not (
            state.draining and state.draining.entries
        )
        if state.is_gone or is_done:
            return False
        if state.replacement:
            return await self._carry_out(state, state.replacement)
        if state.draining and self._paused != state.jobset_uid:
            await self._set_paused(state, "")
            self._paused = state.jobset_uid
        if state.phase != SUSPENDED and await self.faults.decide(state):
            # A watch can lag, so the decision is made again from a direct read.
            fresh = await self._read_again(state)
            if fresh and not fresh.replacement and (replacement := await self.faults.decide(fresh)):
                await self._store(fresh, replacement)
            return True
        if self.faults.failures != node_failures.stored_failures(state.jobset) and not state.is_over:
            await self._annotate(state, node_failures.as_annotation(self.faults.failures))
            return True
        return False

    async def _fall_back(self, state: JobState, need: Need) -> bool:
        """Act on the need if it is due, and return whether this did."""
        now, entries = time.time(), need.entries
        if self._queue_timeout and now >= (lacks_nodes_since(state) or now) + self._queue_timeout:
            return False
        if now < (
            due_at := max(
                need.due_at, self._chose_at.get((need.jobset_uid, need.why), 0) + entries.fallback_seconds
            )
        ):
            self._fallback_at = due_at
            return False
        must_be_stored = need.why is Why.OUT_OF_MEMORY and self.rights.owns
        if self.rights.is_launcher and (entries.spans_clusters or must_be_stored):
            self.request = LauncherRequest(need)
            return True
        fits = await fallback.fits_in_cluster(self._cluster, state, need)
        choice = choose(entries, fits, fits.__getitem__, jobs_ahead(state))
        self._chose_at[need.jobset_uid, need.why] = now
        if choice.index is None and entries.spans_clusters and need.why is Why.WAITED:
            return True  # Storing that would make a launcher put off its look at the other clusters.
        if await fallback.store_choice(self._cluster, state.ref, need, choice):
            for text in fallback.describe_choice(need, choice):
                self._note(text)
        await self._read_again(state)
        await self._cache.refresh_workloads()
        return True

    async def _carry_out(self, state: JobState, replacement: Replacement) -> bool:
        if leaves_cluster(state) and not self.rights.is_launcher:
            assert replacement.entries
            # If its launcher has gone, the job starts again where it is.
            if time.time() < (until := replacement.entries.since + timings.handover_timeout):
                self._wake_at = until
                return False
        if self._must_wait(state, replacement):
            await self._suspend(state)
            if lost := await self.faults.lost_nodes(state, _stopping_pods(state, replacement)):
                await self._store(state, decisions.for_further_loss(state, replacement, lost))
            return bool(lost)
        fresh = await self._read_again(state)
        if fresh and fresh.replacement and not self._must_wait(fresh, fresh.replacement):
            await self._start_again(fresh, fresh.replacement)
        return True

    def _must_wait(self, state: JobState, replacement: Replacement) -> bool:
        now = time.time()
        # The controller of a JobSet that is not suspended may create its Jobs again just as it is deleted.
        is_active = not (state.has_ended or condition(state.jobset, SUSPENDED).get("status") == "True")
        since = self._first_seen.since("suspending", is_active, now)
        until = max(replacement.not_before, since + timings.suspend_confirm_timeout if since else 0)
        if now < until:
            self._wake_at = until
        is_held = identity.HELD_ANNOTATION in state.jobset["metadata"]["annotations"]
        return (
            now < until or is_held or bool(_stopping_pods(state, replacement) or lost_pods_to_wait_for(state))
        )

    async def _suspend(self, state: JobState) -> None:
        if state.jobset_uid != self._suspended and not state.has_ended:
            with ignore_status(404, 409, 422):  # Another monitor has already replaced it.
                await suspension.set_active(self._cluster, state, active=False)
            self._suspended = state.jobset_uid

    async def _start_again(self, state: JobState, replacement: Replacement) -> None:
        queue = await self._queue_progress(state) if state.items else None
        if queue:
            await self._set_paused(state, None)
        # A work queue has nothing left if the lost node came back, and finished its items.
        if (claims_deleted_with(state.jobset) and not replacement.entries) or (queue and not queue.items):
            await self._resume_in_place(state)
        else:
            manifest = successor(
                state, replacement, await suspension.find_workload(self._cluster, state), queue
            )
            if leaves_cluster(state) and self.rights.is_launcher:
                self.request = LauncherRequest(handover=Handover.of(manifest))
                return
            if replacement.entries:
                manifest = await fallback.with_entry(self._cluster, state.ref, manifest, replacement)
            await replacing.replace(self._cluster, state.jobset, manifest)
        await self._cache.refresh_jobset()

    async def _resume_in_place(self, state: JobState) -> None:
        """Go on with the same JobSet, now that none of its pods is stuck."""
        self._suspended = self._paused = ""
        with ignore_status(404, 409, 422):
            if not state.has_ended:
                await suspension.set_active(self._cluster, state, active=True)
            done = state.jobset["metadata"]["annotations"][identity.REPLACEMENT_ANNOTATION]
            annotations = {identity.REPLACEMENT_ANNOTATION: None, identity.RESUMED_ANNOTATION: done}
            if state.entries and state.replacement and (learnt := state.replacement.entries):
                annotations |= replace(learnt, current=state.entries.current).as_annotation()
            patch = {"metadata": {"uid": state.jobset_uid, "annotations": annotations}}
            await self._cluster.patch("JobSet", state.ref.namespace, state.ref.name, patch)

    async def _queue_progress(self, state: JobState) -> QueueProgress:
        completed = await read_completed_indexes(self._cluster, state)
        with suppress(ValueError, ApiError, TimeoutError):
            async with asyncio.timeout(timings.log_tail_retry_timeout):
                return queue_progress(
                    state, completed, self._last_lines, True, await self._read_result(state)
                )
        return queue_progress(state, completed, self._last_lines, False, None)

    async def _set_paused(self, state: JobState, value: str | None) -> None:
        """Add or remove the file that makes a work queue's new pods wait."""
        name = conventions.scripts_secret(state.ref.name)
        with ignore_status(404):
            await self._cluster.patch("Secret", state.ref.namespace, name, {"data": {"paused": value}})

    async def _store(self, state: JobState, replacement: Replacement) -> None:
        annotations = state.run_history.as_annotation() | node_failures.as_annotation(self.faults.failures)
        await self._annotate(
            state, annotations | {identity.REPLACEMENT_ANNOTATION: json.dumps(asdict(replacement))}
        )

    async def _annotate(self, state: JobState, annotations: Mapping[str, str]) -> None:
        """Change the JobSet's annotations, unless it has changed since `state`. The next step retries."""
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
        if fresh is None or fresh.is_gone or fresh.phase == COMPLETED:
            return None
        return fresh if fresh.jobset_uid == state.jobset_uid else None


def _stopping_pods(state: JobState, replacement: Replacement) -> list[Rank]:
    return [rank for rank in state.live_pods if rank.node not in replacement.lost_nodes]
