"""Find the rank that caused an attempt to fail, and explain why it failed.

When one rank of a distributed job fails, the others soon fail too or are stopped. The user needs the log of
the first, so the failed pods are sorted by how likely each is to be the cause.
"""

from collections.abc import Mapping
from dataclasses import replace

from airflow_provider_konduktor._core.jobs.status.outcome import FAILED, Failure
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.work_queue import describe_items
from airflow_provider_konduktor._core.manifests.conventions import CONTAINER, GIVE_UP_CODE, uses_entrypoint
from airflow_provider_konduktor._core.manifests.identity import OUTPUT_ANNOTATION
from airflow_provider_konduktor._core.pods import gpu_faults
from airflow_provider_konduktor._core.pods.failure import FailedPod, describe_failure
from airflow_provider_konduktor._core.pods.log_tail import LAST_LINES
from airflow_provider_konduktor._core.pods.pod import OOM_KILLED, deletion_requested_at
from airflow_provider_konduktor._core.pods.tracebacks import find_cause
from airflow_provider_konduktor._core.timings import timings

FailedRank = FailedPod[Rank]
# More lines than these, such as a launcher's report, would push the traceback out of the last lines.
MAX_LINES_AFTER_EXCEPTION = 10
JOB_LABEL = "batch.kubernetes.io/job-name"


def failed_ranks(state: JobState, attempt: int) -> list[FailedRank]:
    """Return the failed ranks of an attempt, with the likeliest cause first.

    The Jobs of a user's own manifest may have recovered from some of these failures.
    """
    failures = [failed for rank in state.ranks_of(attempt) if (failed := _failed_rank(rank))]
    message = state.terminal_message(attempt)
    # A termination message can name the rank that its pod saw fail first.
    events = {failed.pod.report.first for failed in failures if failed.pod.report}
    blamed = {event.partition(" ")[2] for event in events}
    verbs = {event.partition(" ")[0] for event in events}
    # Only the rank that crashed is told that a silent rank explains its crash.
    crash_came_first = "failed" in verbs and "lost" not in verbs
    failed_items = {rank.uid for rank in state.failed_items}
    # False sorts before True, so each term is false for the likelier cause.
    return sorted(
        failures,
        key=lambda failed: (
            f"first failed job: {failed.pod.item['metadata']['labels'].get(JOB_LABEL)})" not in message,
            state.was_replaced(failed.pod),
            failed.pod.uid not in failed_items,
            failed.has_recovered,
            failed.terminated.get("reason") != OOM_KILLED,
            not failed.disruption or (crash_came_first and _is_known_to_rank_0(failed)),
            failed.was_stopped,
            str(failed.pod.number) not in blamed,
            failed.ended_at,
            failed.pod.number,
        ),
    )


def _is_known_to_rank_0(failed: FailedRank) -> bool:
    """Return whether rank 0 would have named this disruption as the first event, had it come before a crash.

    A pod reports SIGTERM before its trainer stops, and after a crash rank 0 looks for ranks that are silent.
    """
    got_sigterm = bool(failed.pod.report) or not (failed.has_ended or failed.pod.marked_lost_at)
    return got_sigterm or failed.pod.ended_with_node


def _failed_rank(rank: Rank) -> FailedRank | None:
    failures = []
    for status in rank.own_containers:
        # With restartPolicy OnFailure, a failed container is soon waiting again, so lastState counts too.
        terminated = status["state"].get("terminated") or status.get("lastState", {}).get("terminated")
        if terminated and (terminated.get("exitCode") or terminated.get("reason") == OOM_KILLED):
            failures.append(FailedRank(rank, status["name"], terminated))
    if failures:
        return min(failures, key=lambda failed: failed.ended_at)
    if rank.succeeded_despite_disruption:
        return FailedRank(rank, rank.main_container, rank.main_terminated)
    # A pod on a dead node never reports that its containers have ended.
    lost = FailedRank(rank, rank.main_container, {})
    return lost if rank.phase == FAILED or (lost.disruption and not rank.has_ended) else None


def diagnose(state: JobState, attempt: int, last_lines: Mapping[str, list[str]]) -> Failure:
    """Return why an attempt failed. `last_lines` has the end of each failed pod's log, by the pod's UID."""
    message = state.terminal_message(attempt)
    prefix = f"{state.ref.name} failed:" if message else f"Attempt {attempt + 1} failed:"
    failures = failed_ranks(state, attempt)
    if message and (limit := _exceeded_time_limit(state, failures)):
        return _with_outputs(timeout_failure(state, limit), state, state.ranks)
    if message and (failure := _queue_failure(state, failures, last_lines)):
        return failure
    if not failures:
        cause = message or "the cause is unknown"
        return Failure("JobFailed", f"{prefix} {cause}. The pod that failed is gone, so its log is lost.")
    first = _with_own_exception(failures, last_lines)
    failure = describe_first_failure(first, prefix, last_lines, has_failed=first is not failures[0])
    return _with_outputs(failure, state, state.ranks_of(attempt))


def _with_own_exception(failures: list[FailedRank], last_lines: Mapping[str, list[str]]) -> FailedRank:
    """Return the first failure, or a peer's own exception if the first only says that a peer has gone.

    A process closes its connections before it exits, so its peers may report their failures before it does.
    """
    first = find_cause(last_lines.get(failures[0].pod.uid, []))
    if first and first.blames_peer and not failures[0].was_stopped:
        for failed in failures[1:]:
            if (cause := find_cause(last_lines.get(failed.pod.uid, []))) and not cause.blames_peer:
                return failed
    return failures[0]


def _with_outputs(failure: Failure, state: JobState, ranks: list[Rank]) -> Failure:
    """Add where these ranks have uploaded what they left in their output folders."""
    outputs = state.jobset["metadata"].get("annotations", {}).get(OUTPUT_ANNOTATION)
    rank = next((rank for rank in ranks if rank.report and rank.report.has_outputs), None)
    if not (outputs and rank):
        return failure
    attempt = rank.item_attempt if state.items else rank.attempt
    uri = f"{outputs.rpartition('/')[0]}/{state.ref.name}.failed/attempt-{attempt}"
    return replace(
        failure, summary=f"{failure.summary} What it left of its outputs is in {uri}.", output_uri=uri
    )


def describe_first_failure(
    failed: FailedRank, prefix: str, last_lines: Mapping[str, list[str]], has_failed: bool = False
) -> Failure:
    """Describe a rank's end. With `has_failed`, its log has shown that it failed before it was stopped."""
    kind, cause = describe_failure(failed)
    if was_exiting := has_failed and failed.was_stopped:
        kind, cause = "JobFailed", "raised that, and had not exited yet when the other ranks failed."
    rank = failed.pod
    subject = f"rank {rank.number}"
    if rank.main_container != CONTAINER:
        subject += f" (pod {rank.name})"
    if rank.node:
        subject += f" on node {rank.node}"
    lines = last_lines.get(rank.uid, [])
    faults = gpu_faults.describe_faults(lines)
    # After a signal, such as the OOM killer's, any traceback is from before the end.
    has_raised = was_exiting or (kind == "JobFailed" and (failed.exit_code or 0) <= 128)
    exception = None
    if has_raised and (traceback := find_cause(lines)):
        exception, subject = traceback.exception, subject.replace("rank", "Rank", 1)
        prefix = f"{prefix} {exception.rstrip('.')}."
        if len(lines) > traceback.end + MAX_LINES_AFTER_EXCEPTION:
            lines = lines[: traceback.end]
    text = f"{prefix} {subject} {cause} {faults}"
    summary = " ".join(text.replace("\0", "").split())
    return Failure(kind, summary, rank.number, rank.node, failed.exit_code, lines[-LAST_LINES:], exception)


def first_failed_item(
    state: JobState, failures: list[FailedRank], last_lines: Mapping[str, list[str]]
) -> Failure | None:
    """Return why the first item of a work queue that used up its restarts failed, in any of its JobSets."""
    if state.items and state.items.earlier and state.items.earlier.failure:
        return state.items.earlier.failure
    uids = {rank.uid for rank in state.failed_items}
    first = next((failed for failed in failures if failed.pod.uid in uids), None)
    return _with_outputs(describe_first_failure(first, "", last_lines), state, [first.pod]) if first else None


def _queue_failure(
    state: JobState, failures: list[FailedRank], last_lines: Mapping[str, list[str]]
) -> Failure | None:
    if not state.items or (first := first_failed_item(state, failures, last_lines)) is None:
        return None
    items = f"{describe_items(state.items.failed_numbers)} did not succeed, and the others have run"
    return replace(first, summary=f"{state.ref.name} failed: {items}. First, {first.summary}")


def timeout_failure(state: JobState, limit: int) -> Failure:
    return Failure("JobTimeout", f"{state.ref.name} failed: it ran for longer than its limit of {limit} s.")


def _exceeded_time_limit(state: JobState, failures: list[FailedRank]) -> int | None:
    """Return the job's time limit if exceeding it is why the JobSet failed."""
    rules = [rule["name"] for rule in state.jobset["spec"].get("failurePolicy", {}).get("rules", ())]
    has_only_our_rules = uses_entrypoint(state.jobset) and rules[-1:] == ["timeLimit"]
    if has_only_our_rules and state.failed_by_policy:
        # Our rules fail a JobSet outright for two causes. The other, too many restarts, has an exit code.
        if any(failed.terminated.get("exitCode") == GIVE_UP_CODE for failed in failures):
            return None
        return next(iter(state.groups.values())).time_limit
    # Under other rules the JobSet does not give the cause. The sign is a pod deleted at its Job's deadline.
    if failures and (failures[0].disruption or not failures[0].was_stopped):
        return None
    for rank in [failures[0].pod] if failures else state.ranks:
        limit, deleted_at = state.groups[rank.group].time_limit, deletion_requested_at(rank.item)
        began = min(other.created_at for other in state.ranks if other.group == rank.group)
        if limit and deleted_at and deleted_at >= began + limit - timings.job_deadline_slack:
            return limit
    return None
