"""Find the nodes that have stopped answering, with no right to read nodes.

A pod on a dead node keeps its last status for ever, so its status alone cannot be trusted. A node counts as
lost only if two things agree: its kubelet does not answer a request for the pod's log, and something else
points at it, such as the node controller. Kubelets are asked only about pods that look wrong, so a healthy
job costs no requests.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.pod_logs import last_stamp
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.timings import timings

CONCURRENT_PROBES = 32


class LostNodeDetector:
    """Tracks whether the nodes of some pods answer.

    Attributes:
        silent_since: For each node whose kubelet did not answer when it was last asked, since when it has
            not.
        answering: The nodes whose kubelets did answer.
        wake_at: When `check` should next be called.
    """

    def __init__(self, client: Client) -> None:
        self.silent_since: dict[str, float] = {}
        self.answering: set[str] = set()
        self.wake_at = math.inf
        self._client = client
        self._asked_at: dict[str, float] = {}
        self._lost: dict[str, float] = {}
        self._first_seen = FirstSeen()
        # On some clusters the API server can never reach a kubelet. Silence means nothing there.
        self._logs_work = False

    async def check(self, pods: Iterable[Pod], suspect_all_at: float = math.inf) -> dict[str, float]:
        """Return the lost nodes among those of `pods`, each with the time of the first sign of its loss.

        `suspect_all_at` is when the pods themselves gave a sign that one of them may be cut off.
        """
        by_node: defaultdict[str, list[Pod]] = defaultdict(list)
        for pod in pods:
            if pod.node and not pod.gone:
                by_node[pod.node].append(pod)
        now = time.time()
        live = {node: [pod for pod in on_node if not pod.has_ended] for node, on_node in by_node.items()}
        due = {node: self._next_probe(node, live[node], suspect_all_at, now) for node in live if live[node]}
        # An old answer, or an old silence, says nothing about a node that is no longer suspected.
        self.silent_since = {
            node: since for node, since in self.silent_since.items() if due.get(node, math.inf) < math.inf
        }
        if nodes := {node for node, at in due.items() if at <= now}:
            await self._probe({node: live[node][0] for node in nodes})
            if self.silent_since:  # The other nodes show whether the fault is in one node or in all.
                stale = now - timings.kubelet_probe_interval
                others = (node for node in by_node if self._asked_at.get(node, 0) < stale)
                await self._probe({node: by_node[node][0] for node in others})
        self.answering &= by_node.keys()
        now = time.time()
        since = {node: self._lost_since(node, live[node], suspect_all_at <= now, now) for node in due}
        self._lost = {node: at for node, at in since.items() if at is not None}
        times = (self._next_probe(node, live[node], suspect_all_at, now) for node in due)
        self.wake_at = min(times, default=math.inf)
        return self._lost

    def _next_probe(self, node: str, pods: list[Pod], suspect_all_at: float, now: float) -> float:
        """Return when to ask the node's kubelet, which is never for as long as its pods look healthy."""
        deleted_at = self._first_seen.since(node, any(pod.is_deleted for pod in pods), now) or math.inf
        marks = (pod.marked_lost_at or math.inf for pod in pods)
        urgent_at = min(suspect_all_at, deleted_at + timings.pod_stop_time, *marks)
        unready_at = min(pod.unready_since or math.inf for pod in pods) + timings.unready_probe_interval
        urgent_pause, unready_pause = timings.kubelet_probe_interval, timings.unready_probe_interval
        if node in self._lost:
            urgent_pause = unready_pause = timings.lost_node_probe_interval
        elif node in self.silent_since:
            urgent_pause = timings.silent_node_probe_pause
            unready_pause = urgent_pause if self._logs_work else unready_pause
        asked_at = self._asked_at.get(node, 0)
        return min(max(urgent_at, asked_at + urgent_pause), max(unready_at, asked_at + unready_pause))

    def _lost_since(self, node: str, pods: list[Pod], all_are_suspect: bool, now: float) -> float | None:
        asked_at, silent_since = self._asked_at.get(node, 0), self.silent_since.get(node)
        marked_at = min(pod.marked_lost_at or math.inf for pod in pods)
        deadline = min((pod.deletion_deadline for pod in pods if pod.is_deleted), default=math.inf)
        is_overdue = now >= deadline + timings.terminating_stuck_after
        if node in self.answering:
            # The kubelet answers, but it cannot reach the API server, so it will never stop the pod.
            return marked_at if is_overdue and marked_at <= now else None
        if marked_at <= now:
            # Nodes that go silent together are marked a few seconds apart. With no sign of life from any
            # other node, wait for those marks, so that the caller can tell one dead node from an outage.
            is_due = asked_at >= marked_at + (0 if self.answering else timings.node_marks_spread)
            return min(marked_at, silent_since or marked_at) if is_due else None
        if silent_since is None:
            return None
        if self.answering and (all_are_suspect or deadline < math.inf):
            limit = timings.suspect_node_silence
        else:
            is_unclaimed = any("startTime" not in pod.item["status"] for pod in pods)
            limit = (
                timings.unready_node_silence if self._logs_work or is_overdue or is_unclaimed else math.inf
            )
        return silent_since if asked_at >= silent_since + limit else None

    async def _probe(self, pods: dict[str, Pod]) -> None:
        slots = asyncio.Semaphore(CONCURRENT_PROBES)

        async def probe(node: str, pod: Pod) -> None:
            async with slots:
                began = time.time()
                answered = await _kubelet_answers(self._client, pod)
            self._asked_at[node] = time.time()
            since = self.silent_since.pop(node, began)
            self.answering.discard(node)
            if answered:
                self.answering.add(node)
                self._logs_work = True
            elif answered is not None:
                self.silent_since[node] = since

        await asyncio.gather(*(probe(node, pod) for node, pod in pods.items()))


async def _kubelet_answers(client: Client, pod: Pod) -> bool | None:
    """Return whether the pod's kubelet answers, or None if the request did not get as far as the kubelet."""
    try:
        async with asyncio.timeout(timings.kubelet_probe_timeout):
            await last_stamp(client, pod.log_source())
    except TimeoutError:
        return False
    except ApiError as error:
        # The kubelet answers 400 for a container that has not started. The API server answers 500 if it
        # cannot reach the kubelet.
        return {400: True, 500: False}.get(error.status)
    return True
