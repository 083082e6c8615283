"""Read what recovery can learn about the whole cluster.

Each function also works with no right to list nodes.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ignore_status
from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.lost_nodes import LostNodeDetector
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.timings import timings

# The cluster autoscaler and Karpenter report with these Events that a node is coming for a pod.
SCALE_UP_REASONS = ("TriggeredScaleUp", "Nominated")


@dataclass(frozen=True)
class Silence:
    """How many nodes went silent together, out of how many that were answering."""

    silent: int
    total: int

    @property
    def is_widespread(self) -> bool:
        return self.silent > 1 and 2 * self.silent > self.total


async def measure_silence(client: Client, state: JobState, detector: LostNodeDetector, at: float) -> Silence:
    """Count the nodes that went silent at about the time `at`. Those that were dead before do not count."""
    nodes = await _not_ready_since(client)
    if nodes is None:  # The namespace's pods are then the only sample of the cluster.
        items, _ = await client.list("Pod", state.ref.namespace, fields="status.phase=Running")
        nodes = {pod.node: pod.marked_lost_at for pod in map(Pod, items) if pod.node and pod.unready_since}
        nodes |= {pod.node: None for pod in map(Pod, items) if pod.node and not pod.unready_since}
    earliest = at - timings.node_marks_spread
    silent = {node for node, since in nodes.items() if since and since >= earliest} | {*detector.silent_since}
    silent -= {*state.predecessors.replacement.lost_nodes} if state.predecessors else set()
    answering = {node for node, since in nodes.items() if not since} | detector.answering
    return Silence(len(silent), len(silent | answering))


async def has_other_nodes(client: Client, avoided: Collection[str]) -> bool:
    """Return false if it is certain that no node is left when these are avoided."""
    nodes = await _not_ready_since(client)
    return nodes is None or any(since is None and node not in avoided for node, since in nodes.items())


async def is_node_coming(client: Client, namespace: str, pods: Iterable[Pod]) -> bool:
    """Return whether an autoscaler, or a preemption, is making room for one of these pods."""
    by_uid = {pod.uid: pod for pod in pods}
    if any(pod.item["status"].get("nominatedNodeName") for pod in by_uid.values()):
        return True
    for reason in SCALE_UP_REASONS:
        with ignore_status(403):
            events, _ = await client.list("Event", namespace, fields=f"reason={reason}")
            if any(event["involvedObject"].get("uid") in by_uid for event in events):
                return True
    return False


async def _not_ready_since(client: Client) -> dict[str, float | None] | None:
    """Return since when each node has not been ready, or None if nodes cannot be listed."""

    def readiness(node: Object) -> Object:
        ready = condition(node, "Ready")
        stamp = ready.get("lastTransitionTime") or node["metadata"]["creationTimestamp"]
        return {node["metadata"]["name"]: None if ready.get("status") == "True" else parse_time(stamp)}

    with ignore_status(403):
        nodes, _ = await client.list("Node", "", transform=readiness)
        return {name: since for node in nodes for name, since in node.items()}
    return None
