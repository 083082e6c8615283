"""Which rank failed first, and why."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.status.outcome import FAILED, Failure
from airflow_provider_konduktor._core.jobs.status.ranks import (
    OOM_KILLED,
    Rank,
    condition,
    deletion_requested_at,
    parse_time,
)
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.manifests.conventions import CONTAINER, GIVE_UP_CODE, Object, is_wrapped
from airflow_provider_konduktor._core.manifests.unsaved import REMEDY
from airflow_provider_konduktor._core.pods import gpu_faults
from airflow_provider_konduktor._core.pods.log_tail import LAST_LINES
from airflow_provider_konduktor._core.timings import timings

JOB_LABEL = "batch.kubernetes.io/job-name"
STEPS = {
    "bucket": " while checking that it can write its outputs",
    "files": " while fetching its files",
    "setup": " in setup",
    "ssh": " while starting SSH",
    "barrier": " at the barrier",
    "checkpoint": " while restoring its checkpoint",
    "smoke": " at its smoke request",
    "outputs": " while uploading its outputs",
}


@dataclass(frozen=True)
class FailedRank:
    """A rank that failed. `ending` is its failed container's last state, and {} if none ran."""

    rank: Rank
    container: str
    ending: Object

    @property
    def exit_code(self) -> int | None:
        report = self.rank.report
        return report.exit if report else self.ending.get("exitCode")

    @property
    def disruption(self) -> str | None:
        pod = self.rank.pod
        if (target := condition(pod, "DisruptionTarget")).get("status") == "True":
            return f"{target.get('reason')}: {target.get('message')}"
        if pod.get("status", {}).get("reason") == "Evicted":
            return f"Evicted: {pod['status'].get('message')}"
        # Only the node controller makes a pod unready whose containers were last known to be ready.
        ready, containers = condition(pod, "Ready"), condition(pod, "ContainersReady")
        lost = (ready.get("status"), containers.get("status")) == ("False", "True")
        return "its node stopped answering" if lost and not pod["spec"].get("readinessGates") else None

    @property
    def has_ended(self) -> bool:
        return bool(self.ending) or self.rank.phase == FAILED

    @property
    def has_recovered(self) -> bool:
        """The ending is that of an earlier run of a container, which was started again."""
        states = (each["state"] for each in self.rank.containers if each["name"] == self.container)
        return bool(self.ending) and any(
            "waiting" not in each and each.get("terminated") != self.ending for each in states
        )

    @property
    def was_told_to_stop(self) -> bool:
        """Told to stop, by the cluster or because another rank had failed."""
        if report := self.rank.report:
            return report.how == "stopped"
        if self.disruption or (asked := deletion_requested_at(self.rank.pod)) is None:
            return bool(self.disruption)
        return asked < self.ended_at or (asked == self.ended_at and self.exit_code in (137, 143))

    @property
    def ended_at(self) -> float:
        return parse_time(self.ending["finishedAt"]) if self.ending.get("finishedAt") else float("inf")


def failed_ranks(state: JobState, attempt: int) -> list[FailedRank]:
    """The failed ranks, with the likeliest cause first. A manifest's Jobs may have got over some of them."""
    found = [failed for rank in state.ranks_of(attempt) if (failed := _failed_rank(rank))]
    verdict = state.ending.get("message", "") if attempt == state.restarts else ""
    named_first = {report.first.partition(" ")[2] for each in found if (report := each.rank.report)}
    return sorted(
        found,
        key=lambda each: (
            f"first failed job: {each.rank.pod['metadata']['labels'].get(JOB_LABEL)})" not in verdict,
            state.was_replaced(each.rank),
            each.has_recovered,
            each.ending.get("reason") != OOM_KILLED,
            not each.disruption,
            each.was_told_to_stop,
            str(each.rank.number) not in named_first,
            each.ended_at,
            each.rank.number,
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
    rank = first.rank
    who = f"rank {rank.number}"
    if rank.main_container != CONTAINER:
        who += f" (pod {rank.pod['metadata']['name']})"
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
    only_ours = is_wrapped(state.jobset) and rules[-1:] == ["timeLimit"]
    if not (only_ours and state.ending.get("reason") == "FailJobSetFailurePolicyAction"):
        return _deadline_reached(state, found)
    if any(each.ending.get("exitCode") == GIVE_UP_CODE for each in found):
        return None
    return next(iter(state.groups.values())).time_limit


def _deadline_reached(state: JobState, found: list[FailedRank]) -> int | None:
    """Under other rules the JobSet does not say so. Its pod was deleted when its Job's time ran out."""
    if found and (found[0].disruption or not found[0].was_told_to_stop):
        return None
    for rank in [found[0].rank] if found else state.ranks:
        limit, told = state.groups[rank.group].time_limit, deletion_requested_at(rank.pod)
        began = min(each.created_at for each in state.ranks if each.group == rank.group)
        if limit and told and told >= began + limit - timings.job_deadline_slack:
            return limit
    return None


def cause_of(failed: FailedRank) -> tuple[str, str]:
    """The name of its error, and words that follow the rank's."""
    rank, ending, code = failed.rank, failed.ending, failed.exit_code
    if ending.get("reason") == OOM_KILLED:
        return "OOMKilled", f"ran out of memory{_memory_limit(failed)}{_after(ending)}. Raise its memory."
    if rank.report and rank.report.step == "unsaved":
        return (
            "OutputsNotSaved",
            f"wrote files to $KONDUKTOR_OUTPUT_DIR, and there is no bucket to keep them. {REMEDY}",
        )
    if failed.container == CONTAINER and ending.get("exitCode") == GIVE_UP_CODE:
        return "JobDisrupted", "did not start, since the job has had more restarts than job_config allows."
    if rank.disk_eviction:
        return "JobFailed", f"was evicted for its use of the disk{_after(ending)}: {rank.disk_eviction}"
    if failed.disruption:
        return "JobDisrupted", f"was disrupted{_after(ending)} ({failed.disruption})."
    if failed.was_told_to_stop:
        return "JobDisrupted", f"was told to stop{_after(ending)}."
    if not ending:
        status = rank.pod["status"]
        return "JobFailed", f"could not run ({status.get('reason')}: {status.get('message')})."
    if ending.get("reason") in ("StartError", "ContainerCannotRun"):
        return "JobFailed", f"could not start: {ending.get('message')}"
    where = STEPS.get(rank.report.step, "") if rank.report else ""
    if failed.container != rank.main_container:
        where = f" in container {failed.container}"
    return "JobFailed", f"ended with exit code {code}{_signal_name(code)}{where}{_after(ending)}."


def _memory_limit(failed: FailedRank) -> str:
    for container in failed.rank.pod["spec"]["containers"]:
        limit = container.get("resources", {}).get("limits", {}).get("memory")
        if container["name"] == failed.container and limit:
            return f" (limit {limit})"
    return ""


def _signal_name(code: int | None) -> str:
    # Only these have the same number on the worker's system as on Linux.
    shared = (signal.SIGHUP, signal.SIGINT, signal.SIGILL, signal.SIGABRT, signal.SIGFPE, signal.SIGKILL)
    names = {128 + each: each.name for each in (*shared, signal.SIGSEGV, signal.SIGPIPE, signal.SIGTERM)}
    return f" ({names[code]})" if code in names else ""


def _after(ending: Object) -> str:
    if not (ending.get("startedAt") and ending.get("finishedAt")):
        return ""
    return f" after {duration(parse_time(ending['finishedAt']) - parse_time(ending['startedAt']))}"


def duration(length: float) -> str:
    minutes, rest = divmod(round(length), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
