"""Which rank failed first, and why."""

from collections.abc import Mapping

from airflow_provider_konduktor._core.jobs.status.outcome import FAILED, Failure
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.manifests.conventions import CONTAINER, GIVE_UP_CODE, uses_entrypoint
from airflow_provider_konduktor._core.pods import gpu_faults
from airflow_provider_konduktor._core.pods.failure import FailedPod, cause_of
from airflow_provider_konduktor._core.pods.log_tail import LAST_LINES
from airflow_provider_konduktor._core.pods.pod import OOM_KILLED, deletion_requested_at
from airflow_provider_konduktor._core.timings import timings

FailedRank = FailedPod[Rank]
JOB_LABEL = "batch.kubernetes.io/job-name"


def failed_ranks(state: JobState, attempt: int) -> list[FailedRank]:
    """The failed ranks, with the likeliest cause first. A manifest's Jobs may have got over some of them."""
    found = [failed for rank in state.ranks_of(attempt) if (failed := _failed_rank(rank))]
    verdict = state.ending.get("message", "") if attempt == state.restarts else ""
    named_first = {report.first.partition(" ")[2] for each in found if (report := each.pod.report)}
    return sorted(
        found,
        key=lambda each: (
            f"first failed job: {each.pod.item['metadata']['labels'].get(JOB_LABEL)})" not in verdict,
            state.was_replaced(each.pod),
            each.has_recovered,
            each.ending.get("reason") != OOM_KILLED,
            not each.disruption,
            each.was_told_to_stop,
            str(each.pod.number) not in named_first,
            each.ended_at,
            each.pod.number,
        ),
    )


def _failed_rank(rank: Rank) -> FailedRank | None:
    failed = [
        FailedRank(rank, container["name"], ending)
        for container in rank.own_containers
        # With restartPolicy OnFailure, a container that failed is soon waiting again.
        if (
            ending := container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
        )
        and (ending.get("exitCode") or ending.get("reason") == OOM_KILLED)
    ]
    if failed:
        return min(failed, key=lambda each: each.ended_at)
    if rank.succeeded_despite_disruption:
        return FailedRank(rank, rank.main_container, rank.main_terminated)
    # A pod on a dead node never reports its end.
    silent = FailedRank(rank, rank.main_container, {})
    return silent if rank.phase == FAILED or (silent.disruption and not rank.has_ended) else None


def diagnose(state: JobState, attempt: int, last_lines: Mapping[str, list[str]]) -> Failure:
    """Why `attempt` failed. `last_lines` is by pod UID."""
    verdict = state.ending.get("message", "") if attempt == state.restarts else ""
    lead = f"{state.ref.name} failed:" if verdict else f"Attempt {attempt + 1} failed:"
    found = failed_ranks(state, attempt)
    if verdict and (limit := _time_limit_passed(state, found)):
        return out_of_time(state, limit)
    if not found:
        cause = verdict or "no cause was seen"
        return Failure("JobFailed", f"{lead} {cause}. Its failed pod is gone, and its log with it.")
    first = found[0]
    kind, cause = cause_of(first)
    rank = first.pod
    who = f"rank {rank.number}"
    if rank.main_container != CONTAINER:
        who += f" (pod {rank.item['metadata']['name']})"
    if rank.node:
        who += f" on node {rank.node}"
    lines = last_lines.get(rank.uid, [])
    summary = " ".join(f"{lead} {who} {cause} {gpu_faults.describe_faults(lines)}".replace("\0", "").split())
    return Failure(kind, summary, rank.number, rank.node, first.exit_code, lines[-LAST_LINES:])


def out_of_time(state: JobState, limit: int) -> Failure:
    return Failure("JobTimeout", f"{state.ref.name} failed: it ran for longer than its limit of {limit} s.")


def _time_limit_passed(state: JobState, found: list[FailedRank]) -> int | None:
    """Our rules fail a JobSet outright for two causes, and the other leaves a pod that says so."""
    spec = state.jobset["spec"]
    rules = [rule["name"] for rule in spec.get("failurePolicy", {}).get("rules", ())]
    only_ours = uses_entrypoint(state.jobset) and rules[-1:] == ["timeLimit"]
    if not (only_ours and state.ending.get("reason") == "FailJobSetFailurePolicyAction"):
        return _deadline_reached(state, found)
    if any(each.ending.get("exitCode") == GIVE_UP_CODE for each in found):
        return None
    return next(iter(state.groups.values())).time_limit


def _deadline_reached(state: JobState, found: list[FailedRank]) -> int | None:
    """Under other rules the JobSet does not say so. Its pod was deleted when its Job's time ran out."""
    if found and (found[0].disruption or not found[0].was_told_to_stop):
        return None
    for rank in [found[0].pod] if found else state.ranks:
        limit, told = state.groups[rank.group].time_limit, deletion_requested_at(rank.item)
        began = min(each.created_at for each in state.ranks if each.group == rank.group)
        if limit and told and told >= began + limit - timings.job_deadline_slack:
            return limit
    return None
