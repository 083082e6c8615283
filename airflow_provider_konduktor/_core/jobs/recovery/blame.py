"""Find the failures in a job's state that point at a node."""

import re
from collections.abc import Iterator, Mapping

from airflow_provider_konduktor._core.jobs.status import node_failures
from airflow_provider_konduktor._core.jobs.status.failure import FailedRank, failed_ranks
from airflow_provider_konduktor._core.jobs.status.node_failures import CANNOT_START, NodeFailure
from airflow_provider_konduktor._core.jobs.status.outcome import FAILED
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import PENDING, JobState
from airflow_provider_konduktor._core.manifests.conventions import RESTART_CODE
from airflow_provider_konduktor._core.pods.gpu_faults import has_hardware_fault
from airflow_provider_konduktor._core.pods.pod import OOM_KILLED
from airflow_provider_konduktor._core.pods.wait_reasons import WaitCode, pod_wait_reasons
from airflow_provider_konduktor._core.pods.warning_events import current_warnings, event_time
from airflow_provider_konduktor._core.timings import timings

# These come from the node's container runtime or its network, and not from the pod's spec.
NODE_ERRORS = re.compile(
    "FailedCreatePodSandBox|FailedCreatePodContainer|CreateContainerError|RunContainerError"
)
WRONG_COMMAND = re.compile(r"\bexec: ")
# If pods cannot start on this many nodes, the nodes are not the cause, and startup_timeout says what is.
MAX_START_FAILURES = 3


def ended_failures(state: JobState, last_lines: Mapping[str, list[str]]) -> Iterator[NodeFailure]:
    """Yield the first failure of each attempt that is over, unless its node cannot be the cause."""
    if state.items:
        # Items fail independently, so an ordinary failure says more about the item than about its node.
        found = (_node_failure(failed, last_lines) for failed in failed_ranks(state, state.restarts))
        yield from (failure for failure in found if failure and failure.kind != node_failures.FAILED)
        return
    for attempt in sorted({rank.attempt for rank in state.all_ranks}):
        failures = failed_ranks(state, attempt) if attempt < state.restarts or state.phase == FAILED else []
        if failures and (failure := _node_failure(failures[0], last_lines)):
            yield failure


def _node_failure(failed: FailedRank, last_lines: Mapping[str, list[str]]) -> NodeFailure | None:
    rank, reason = failed.pod, failed.terminated.get("reason")
    if not rank.node or failed.disruption or failed.was_stopped or reason == OOM_KILLED:
        return None
    if has_hardware_fault(last_lines.get(rank.uid, ())):
        return NodeFailure(rank.uid, rank.node, node_failures.GPU_FAULT)
    if failed.terminated.get("exitCode") == RESTART_CODE:  # The checkpoint that it restored is suspected.
        return None
    refused = reason == "StartError" and not WRONG_COMMAND.search(failed.terminated.get("message", ""))
    # With no terminated container, the kubelet has rejected the pod, as it does if a GPU is unhealthy.
    kind = CANNOT_START if refused or not failed.terminated else node_failures.FAILED
    return NodeFailure(rank.uid, rank.node, kind)


def stuck_pods(state: JobState) -> Iterator[tuple[float, Rank, str]]:
    """Yield each pod that may be unable to start because of its node, with when to give up, and why."""
    known = node_failures.stored_failures(state.jobset)
    if sum(failure.kind == CANNOT_START for failure in known) >= MAX_START_FAILURES:
        return
    started = {(rank.group, rank.node) for rank in state.ranks if rank.phase != PENDING}
    for rank in state.ranks:
        if rank.phase != PENDING or rank.is_deleted or not rank.placed_at:
            continue
        due = rank.placed_at + timings.node_start_timeout
        if "startTime" not in rank.item["status"]:
            yield due, rank, f"The kubelet of {rank.node} has not taken up the pod of rank {rank.number}."
        # An Event that has not come again is about a problem that has passed, as before a long image pull.
        lasting = (event for event in state.warnings if event_time(event) >= (rank.placed_at + due) / 2)
        warnings = current_warnings(lasting)
        starts_elsewhere = any(group == rank.group and node != rank.node for group, node in started)
        for reason in pod_wait_reasons(rank, warnings, f"Rank {rank.number}", state.redact):
            is_fault = reason.code in (WaitCode.CONTAINER_WAITING, WaitCode.POD_WARNING)
            if is_fault and (starts_elsewhere or NODE_ERRORS.search(reason.message)):
                yield due, rank, reason.message
                break
