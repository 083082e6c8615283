"""Build the JobSet that replaces another, from that JobSet alone. No task file is at hand in a triggerer."""

import copy
import json
from dataclasses import asdict

from airflow_provider_konduktor._core.jobs.recovery.renaming import rename_replicated_job
from airflow_provider_konduktor._core.jobs.status.kueue import Workload
from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors, Replacement
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.usage import gpu_seconds
from airflow_provider_konduktor._core.jobs.status.work_queue import QueueProgress, parse_items
from airflow_provider_konduktor._core.manifests import conventions, identity
from airflow_provider_konduktor._core.manifests.conventions import Object

# Kueue changes these parts of a pod template when it admits the job.
ADMISSION_FIELDS = {
    "metadata": ("labels", "annotations"),
    "spec": ("nodeSelector", "tolerations", "schedulingGates"),
}


def successor(
    state: JobState, replacement: Replacement, workload: Workload | None, queue: QueueProgress | None
) -> Object:
    """Return the manifest of the next JobSet, with the job's counts and limits carried over."""
    old, earlier = state.jobset["metadata"], state.predecessors
    count = (earlier.count if earlier else 0) + 1
    losses = (earlier.losses if earlier else 0) + bool(replacement.lost_nodes)
    used = earlier.earlier_entries if earlier else (0, 0)
    if replacement.entries:
        ran = round(state.run_history.run_seconds)
        used = ran, gpu_seconds(state, ran)
    record = Predecessors(count, losses, state.launched_at, state.jobset_uid, replacement, queue, used)
    annotations = {
        key: text for key, text in old["annotations"].items() if key != identity.REPLACEMENT_ANNOTATION
    }
    annotations |= state.run_history.as_annotation()
    annotations[identity.PREDECESSORS_ANNOTATION] = json.dumps(asdict(record), ensure_ascii=False)
    labels = old["labels"] | {identity.JOB_UID_LABEL: state.ref.uid}
    metadata = {
        "name": old["name"],
        "namespace": old["namespace"],
        "labels": labels,
        "annotations": annotations,
    }
    spec = copy.deepcopy(state.jobset["spec"])
    jobset = {"apiVersion": conventions.JOBSET_API, "kind": "JobSet", "metadata": metadata, "spec": spec}
    spec.pop("suspend", None)
    if workload:
        _undo_admission(jobset, workload)
    for template in conventions.pod_templates(jobset):
        template["metadata"]["labels"] |= {identity.JOB_UID_LABEL: state.ref.uid}
        template["metadata"]["labels"] |= {identity.REPLACEMENTS_LABEL: str(count)}
    if (policy := spec.get("failurePolicy", {})).get("maxRestarts"):
        policy["maxRestarts"] = max(policy["maxRestarts"] - replacement.counted_restarts, 0)
    replacement.avoided.apply(jobset)
    _set_variables(
        jobset,
        {conventions.FIRST_ATTEMPT: str(replacement.next_attempt), "_KONDUKTOR_REPLACEMENTS": str(count)},
    )
    if replacement.is_out_of_memory:  # The next attempt uses up none of the job's restarts.
        last_attempt = int(dict(conventions.variables(jobset))[conventions.LAST_ATTEMPT])
        _set_variables(jobset, {conventions.LAST_ATTEMPT: str(last_attempt + 1)})
    if queue:
        _set_variables(jobset, {"_KONDUKTOR_ITEMS": queue.items})
        spec["replicatedJobs"][0]["template"]["spec"]["completions"] = len(parse_items(queue.items))
    elif replacement.lost_nodes:
        _move_outputs(jobset, replacement.next_attempt)
    # In a work queue, a pod's index is no longer its item, so its name must not look like an earlier pod's.
    for group in state.groups if queue else _groups_with_stuck_jobs(state, replacement):
        rename_replicated_job(jobset, group, count)
    return jobset


def _groups_with_stuck_jobs(state: JobState, replacement: Replacement) -> set[str]:
    """Return the replicated jobs that have a Job which the controller has begun to delete, and cannot."""
    attempt = state.first_attempt + state.own_restarts
    stuck = (rank for rank in state.live_pods if state.has_ended or rank.attempt < attempt)
    return {rank.group for rank in stuck} | {*replacement.renames}


def _undo_admission(jobset: Object, workload: Workload) -> None:
    """Restore each pod template from the Workload, so that Kueue may choose another flavor."""
    originals = {pod_set["name"]: pod_set["template"] for pod_set in workload.item["spec"]["podSets"]}
    for entry, template in zip(
        jobset["spec"]["replicatedJobs"], conventions.pod_templates(jobset), strict=True
    ):
        for part, keys in ADMISSION_FIELDS.items():
            original = originals.get(entry["name"], template)[part]
            kept = {key: value for key, value in template[part].items() if key not in keys}
            template[part] = kept | copy.deepcopy({key: original[key] for key in keys if key in original})


def _move_outputs(jobset: Object, attempt: int) -> None:
    """Give the outputs a new prefix, which a pod on a lost node does not know and so cannot write to."""
    annotations = jobset["metadata"]["annotations"]
    if old := annotations.get(identity.OUTPUT_ANNOTATION):
        uri = f"{old.rpartition('/')[0]}/{jobset['metadata']['name']}.attempt-{attempt}"
        annotations[identity.OUTPUT_ANNOTATION] = uri
        _set_variables(jobset, dict.fromkeys(("KONDUKTOR_OUTPUT_URI", "_KONDUKTOR_OUTPUTS"), uri))


def _set_variables(jobset: Object, values: dict[str, str]) -> None:
    """Change those of these variables that the JobSet has. A user's own manifest has none of them."""
    for entry in conventions.env_entries(jobset):
        if entry["name"] in values:
            entry["value"] = values[entry["name"]].replace("$", "$$")
