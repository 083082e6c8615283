"""Record the nodes on which a job's attempts failed first, and decide which of those nodes are bad."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from airflow_provider_konduktor._core.conversions import from_annotation
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import NODE_FAILURES_ANNOTATION

# A fault that shows on every node must not exclude the whole cluster.
MAX_KEPT = 8
FAILED, GPU_FAULT, CANNOT_START = "failed", "gpu", "start"
DESCRIPTIONS = {
    FAILED: "a rank there was twice the first to fail",
    GPU_FAULT: "a rank's log there showed a GPU fault",
    CANNOT_START: "a pod could not start there",
}


@dataclass(frozen=True)
class NodeFailure:
    """One failure of the pod with the UID `pod`. `kind` is a key of DESCRIPTIONS."""

    pod: str
    node: str
    kind: str


def stored_failures(jobset: Object) -> tuple[NodeFailure, ...]:
    return from_annotation(tuple[NodeFailure, ...], jobset, NODE_FAILURES_ANNOTATION) or ()


def as_annotation(failures: Iterable[NodeFailure]) -> dict[str, str]:
    return {NODE_FAILURES_ANNOTATION: json.dumps([asdict(failure) for failure in failures])}


def combined(*failures: NodeFailure) -> tuple[NodeFailure, ...]:
    """Return the latest failures, with one for each pod."""
    by_pod: dict[str, NodeFailure] = {}
    for failure in failures:
        known = by_pod.pop(failure.pod, failure)
        by_pod[failure.pod] = known if failure.kind == FAILED else failure
    return tuple(by_pod.values())[-MAX_KEPT:]


def bad_nodes(failures: Iterable[NodeFailure]) -> dict[str, str]:
    """Return why each bad node is bad. One ordinary failure says nothing about its node."""
    seen: set[str] = set()
    bad: dict[str, str] = {}
    for failure in failures:
        if failure.kind != FAILED or (failure.node in seen and failure.node not in bad):
            bad[failure.node] = DESCRIPTIONS.get(failure.kind, DESCRIPTIONS[FAILED])
        seen.add(failure.node)
    return bad


def describe_bad_nodes(bad: dict[str, str]) -> str:
    return " ".join(f"It avoids the node {node}, because {why}." for node, why in bad.items())
