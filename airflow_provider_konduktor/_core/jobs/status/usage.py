"""Work out how long a job has waited and run, and on how many GPUs."""

from dataclasses import replace

from airflow_provider_konduktor._core.jobs.status.lost_pods import lost_pods_to_wait_for
from airflow_provider_konduktor._core.jobs.status.outcome import COMPLETED, JobSummary
from airflow_provider_konduktor._core.jobs.status.run_history import RunHistory
from airflow_provider_konduktor._core.jobs.status.state import SUSPENDED, JobState
from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.checkpoints import checkpoint_uri
from airflow_provider_konduktor._core.manifests.conventions import gpus_of
from airflow_provider_konduktor._core.manifests.identity import OUTPUT_ANNOTATION


def summarize(state: JobState, now: float) -> JobSummary:
    """Return the job's summary, with its usage up to its end, or up to `now` if it has not ended."""
    ref = state.ref
    uri = state.jobset["metadata"].get("annotations", {}).get(OUTPUT_ANNOTATION)
    restarts = state.items.restarts if state.items else state.restarts
    job = JobSummary(
        ref.name, ref.namespace, ref.uid, state.phase, num_nodes(state), restarts, output_uri=uri
    )
    if state.entries:
        job = replace(job, resources=state.entries.entry.describe())
    if state.phase == COMPLETED:
        job = replace(job, checkpoint_uri=checkpoint_uri(state.jobset, uri))
    ended = parse_time(state.end_condition["lastTransitionTime"]) if state.end_condition else now
    age = max(round(ended - state.launched_at), 0)
    if not (state.spans or state.run_history.until):
        # A job that has ended did run, but no pod is left to show when, so its usage is unknown.
        return job if state.end_condition else replace(job, queued_seconds=age)
    ran = round(run_time(state, ended))
    return replace(
        job, queued_seconds=max(age - ran, 0), run_seconds=ran, gpu_seconds=gpu_seconds(state, ran)
    )


def gpu_seconds(state: JobState, run_seconds: int) -> int:
    """Return the GPU seconds of a job that has run for so long. Its entries may differ in their GPUs."""
    ran_earlier, used_earlier = state.predecessors.earlier_entries if state.predecessors else (0, 0)
    return used_earlier + max(run_seconds - ran_earlier, 0) * gpus(state)


def run_time(state: JobState, now: float) -> float:
    """Return for how many seconds at least one rank has had a node, over all runs."""
    spans = list(state.spans.values())
    if state.end_condition and state.scheduled_at:
        spans.append((state.scheduled_at, now))
    return RunHistory.of(state.jobset).run_time(spans, now)


def waiting_since(state: JobState) -> float | None:
    """Return when the current run began to wait for a node, or None if no timestamp shows that."""
    if planned := state.replacement:
        return planned.noticed_at if planned.was_waiting or lost_pods_to_wait_for(state) else None
    has_run = state.own_restarts or state.spans or state.run_history.until
    if state.workload and not (has_run or state.workload.may_have_run):
        return state.workload.created_at
    began = state.created_at
    if state.own_restarts and state.phase != SUSPENDED:
        # JobSet records the time of a restart only from 0.12, and only for the first of several in a row.
        began = min((rank.created_at for rank in state.ranks), default=0)
    # The Suspended condition changes a moment after spec.suspend does, and is stale until then.
    if (state.phase == SUSPENDED) != (condition(state.jobset, SUSPENDED).get("status") == "True"):
        return None if state.suspend_changed_at or state.all_ranks else began
    return max(began, state.suspend_changed_at) if began else None


def num_nodes(state: JobState) -> int:
    """Return the job's size, as it was before a work queue had fewer items left than nodes."""
    return state.items.earlier.size if state.items and state.items.earlier else state.size


def gpus(state: JobState) -> int:
    count = sum(group.pods_at_once * gpus_of(group.pod_spec) for group in state.groups.values())
    return count * num_nodes(state) // state.size if state.items else count
