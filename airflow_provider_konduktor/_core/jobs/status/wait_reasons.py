"""Why a job is not running."""

from airflow_provider_konduktor._core.jobs.status.kueue import Workload
from airflow_provider_konduktor._core.jobs.status.ranks import Rank, condition
from airflow_provider_konduktor._core.jobs.status.state import PENDING, SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.warning_events import complaints, key_of
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.timings import timings

ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
HOPELESS_WAITS = ("InvalidImageName", "ErrImageNeverPull")
# The kubelet's message is what the hook printed, which may hold a secret.
HOOK_OUTPUT = "`kubectl describe pod` shows what the hook printed."


def obstacles(state: JobState, now: float) -> dict[str, str]:
    """A sentence for each thing in the way, by a key that stays the same while that thing does."""
    found = _in_the_queue(state, now) if state.phase == SUSPENDED else _of_ranks(state)
    for rank in sorted(state.ranks, key=lambda rank: rank.number, reverse=True):
        found |= _of_containers(rank)
    found |= {complaint.key: complaint.text for complaint in complaints(state)}
    for rank in state.terminating_ranks[:1]:
        if now >= rank.deletion_deadline + timings.terminating_stuck_after:
            found["stuck"] = f"{describe_stuck(rank.pod)} The job can neither restart nor end until it goes."
    return found


def describe_wait(state: JobState, now: float) -> str:
    """For a wait that has lasted, so it also names what is ordinarily over in a moment."""
    causes = list(obstacles(state, now).values())
    workload = state.workload
    if state.phase == SUSPENDED and workload and workload.active and workload.is_admitted:
        causes.append("Kueue has admitted it, but has not resumed the JobSet.")
    return " ".join(causes)


def next_change(state: JobState, now: float) -> float | None:
    """When time alone may add an obstacle."""
    times = [rank.deletion_deadline + timings.terminating_stuck_after for rank in state.terminating_ranks[:1]]
    if state.phase == SUSPENDED:
        times.append(state.created_at + timings.kueue_reaction)
    return min((time for time in times if time > now), default=None)


def can_never_start(state: JobState) -> bool:
    waits = (reason for rank in state.ranks for reason, _ in waits_of(rank))
    return any(reason in HOPELESS_WAITS for reason in waits) or any(
        each.hopeless for each in complaints(state)
    )


def describe_stuck(pod: Object) -> str:
    finalizers = [name for name in pod["metadata"].get("finalizers", ()) if "job-tracking" not in name]
    cause = f"the finalizer {finalizers[0]}" if finalizers else f"its node {pod['spec'].get('nodeName')}"
    return f"The pod {pod['metadata']['name']} is stuck in Terminating, held by {cause}."


def _in_the_queue(state: JobState, now: float) -> dict[str, str]:
    if state.workload:
        return _of_workload(state.workload) | _of_silence(state, state.workload, now)
    if not state.queue:
        return {SUSPENDED: "It is suspended."}
    found = {"queued": f"It waits in the queue {state.queue}."}
    if state.workloads_known and now >= state.created_at + timings.kueue_reaction:
        found["no workload"] = (
            "Kueue has made no Workload for it, so it is not in line. Check that its priority class exists, "
            "and that Kueue runs and manages JobSets in this namespace."
        )
    return found


def _of_workload(workload: Workload) -> dict[str, str]:
    evicted = workload.holds("Evicted")
    if not workload.active:
        cause = (
            f": {evicted['message']}" if workload.deactivation_by_kueue else ", and waits until it is resumed"
        )
        return {"inactive": f"It is deactivated in the queue {workload.queue}{cause}."}
    if workload.is_admitted:
        return {}
    found = {"queued": f"It waits in the queue {workload.queue}."}
    if evicted.get("reason", "Deactivated") != "Deactivated":
        key = f"evicted {evicted['lastTransitionTime']}"
        found = {key: f"Kueue evicted it ({evicted['reason']}): {evicted['message']}"} | found
    if refusal := workload.refusal:
        found[key_of(refusal)] = f"Kueue has not admitted it: {refusal}"
    elif workload.holds("QuotaReserved") and not workload.holds("Admitted"):
        for check in workload.item["status"].get("admissionChecks", ()):
            if check["state"] != "Ready":
                told = f"It has quota, and waits for the admission check {check['name']}. {check['message']}"
                found[told] = told.strip()
    return found


def _of_silence(state: JobState, workload: Workload, now: float) -> dict[str, str]:
    """For a job that Kueue has not looked at."""
    if workload.refusal:
        return {}
    if twin := state.lines.refused_equivalent(workload):
        source = f"It said so of {twin.item['metadata']['name']}, which asks for the same."
        return {key_of(twin.refusal): f"Kueue has not admitted it: {twin.refusal}. {source}"}
    has_answer = condition(workload.item, "QuotaReserved") or not workload.active
    if has_answer or now < state.created_at + timings.kueue_reaction:
        return {}
    return {
        "no reason": "Kueue has given no reason. It gives none behind the first job of a StrictFIFO queue, "
        "nor for a request that it has already refused to another job."
    }


def _of_ranks(state: JobState) -> dict[str, str]:
    found: dict[str, str] = {}
    for rank in sorted(state.ranks, key=lambda rank: rank.number):
        if rank.phase != PENDING or rank.leaving:
            continue
        scheduled = condition(rank.pod, "PodScheduled")
        if scheduled.get("status") == "False":
            cause = scheduled.get("message") or scheduled.get("reason", "")
            key = key_of(cause.partition(" preemption:")[0])
            found.setdefault(key, f"Rank {rank.number} has no node: {cause}")
        for reason, message in waits_of(rank):
            found.setdefault(
                key_of_wait(reason, message), f"Rank {rank.number} cannot start: {reason}: {message}"
            )
    return found


def _of_containers(rank: Rank) -> dict[str, str]:
    """What happens inside a pod that lives on."""
    if rank.leaving or rank.has_ended:
        return {}
    found = {}
    for container in rank.containers:
        name, code = container["name"], container.get("lastState", {}).get("terminated", {}).get("exitCode")
        if code:
            told = f"The container {name} of rank {rank.number} ended with exit code {code}"
            found[f"restarted {name}"] = f"{told}, and is started again."
    if rank.main_terminated and (
        others := [each["name"] for each in rank.containers if "running" in each["state"]]
    ):
        found[f"outlived {rank.group}"] = (
            f"The container {rank.main_container} of rank {rank.number} has ended with exit code "
            f"{rank.main_terminated.get('exitCode')}. Its pod waits for {', '.join(others)} to end."
        )
    return found


def key_of_wait(reason: str, message: str) -> str:
    """Return a key for why a container waits."""
    if reason == "CreateContainerConfigError":  # Its message names the Secret or the key that is missing.
        return key_of(message)
    # The kubelet swings between these two for as long as a pull fails.
    return "ErrImagePull" if reason == "ImagePullBackOff" else reason


def waits_of(rank: Rank) -> list[tuple[str, str]]:
    waits = (container["state"].get("waiting", {}) for container in rank.containers)
    return [
        (wait["reason"], HOOK_OUTPUT if wait["reason"].endswith("HookError") else wait.get("message", ""))
        for wait in waits
        if wait.get("reason") and wait["reason"] not in ORDINARY_WAITS
    ]
