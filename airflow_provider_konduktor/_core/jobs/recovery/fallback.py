"""Move a job to another entry of its task's resources.

A monitor can do that alone within the job's cluster, where a Secret holds a JobSet for each entry. Another
cluster needs the task file and Airflow's connections, and an OOM kill must be stored for the task's retries.
For those, the monitor ends its wait with a `LauncherRequest`.
"""

import json
import time
from dataclasses import asdict, dataclass, replace

from airflow_provider_konduktor._core.conversions import unpack
from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset, list_pods
from airflow_provider_konduktor._core.jobs.recovery import decisions
from airflow_provider_konduktor._core.jobs.recovery.handover import Handover
from airflow_provider_konduktor._core.jobs.status import node_failures
from airflow_provider_konduktor._core.jobs.status.fallback import Need, Why, jobs_ahead, need_of
from airflow_provider_konduktor._core.jobs.status.kueue import JOB_UID_LABEL, QueuePositions, may_be_queued
from airflow_provider_konduktor._core.jobs.status.outcome import COMPLETED, JobRef
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.state import PENDING, JobState
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ignore_status
from airflow_provider_konduktor._core.manifests import conventions, identity
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.plan.fit import Fit, Room, read_fits
from airflow_provider_konduktor._core.plan.node_inventory import read_inventory
from airflow_provider_konduktor._core.plan.ranking import Choice


@dataclass(frozen=True)
class LauncherRequest:
    """Asks the launcher to choose an entry for a `need`, or to take a stopped job to another cluster."""

    need: Need | None = None
    handover: Handover | None = None


async def stored_jobsets(client: Client, ref: JobRef) -> dict[int, Object]:
    """Return the JobSet of each entry in the job's cluster, by the entry's index."""
    secret = await client.find("Secret", ref.namespace, conventions.entries_secret(ref.name))
    return {int(index): item for index, item in unpack(secret["data"]["jobsets"]).items()} if secret else {}


async def fits_in_cluster(client: Client, state: JobState, need: Need) -> dict[int, Fit]:
    """Return the fit of each candidate that is in the job's own cluster."""
    entries, ref = need.entries, state.ref
    local = [index for index in need.candidates if entries.is_in_same_cluster(index)]
    if not local:
        return {}
    stored = await stored_jobsets(client, ref)
    items = {entries.all[index]: stored[index] for index in local if index in stored}
    own_pods, waits_in = (
        (conventions.JOBSET_NAME_LABEL, ref.name),
        None if jobs_ahead(state) is None else state.queue,
    )
    fits = await read_fits(client, ref.namespace, await read_inventory(client), items, own_pods, waits_in)
    lost = Fit(Room.NEVER, f"The Secret {conventions.entries_secret(ref.name)} is gone.")
    return {index: fits.get(entries.all[index], lost) for index in local}


async def state_with_need(client: Client, ref: JobRef, need: Need) -> JobState | None:
    """Read the job's state from the API server, or return None if the job no longer has this need."""
    jobset = await find_jobset(client, ref)
    if jobset is None or jobset["metadata"]["uid"] != need.jobset_uid:
        return None
    queued = None
    with ignore_status(403, 404):
        queued = (
            (await client.list("Workload", ref.namespace, JOB_UID_LABEL))[0]
            if may_be_queued(jobset)
            else None
        )
    own = queued and [item for item in queued if item["metadata"]["labels"][JOB_UID_LABEL] == need.jobset_uid]
    pods = [(pod, False) for pod in await list_pods(client, ref)]
    state = JobState(jobset, pods, workloads=own, queue_positions=QueuePositions(queued or ()))
    planned = state.replacement or state.draining
    if state.is_gone or state.phase == COMPLETED or (planned and planned.entries):
        return None
    # The pod that ran out of memory may be gone by now, and this has not read the Events about refused pods.
    cannot_be_checked = need.why is Why.OUT_OF_MEMORY or (
        need.why is Why.NEVER_STARTS and state.phase == PENDING and not state.ranks
    )
    fresh = need_of(state)
    return (
        state
        if cannot_be_checked or (fresh and fresh.why is need.why and fresh.due_at <= time.time())
        else None
    )


async def store_choice(client: Client, ref: JobRef, need: Need, choice: Choice) -> bool:
    """Store the choice on the JobSet for any monitor to act on, and return whether it was still needed."""
    while state := await state_with_need(client, ref, need):
        now = time.time()
        if choice.index is None:
            annotations = replace(need.entries, since=now).as_annotation()
        else:
            replacement = decisions.for_entry(state, need, choice.index, now)
            annotations = {identity.REPLACEMENT_ANNOTATION: json.dumps(asdict(replacement))}
        patch = {"resourceVersion": state.jobset["metadata"]["resourceVersion"], "annotations": annotations}
        with ignore_status(404, 409):
            await client.patch("JobSet", ref.namespace, ref.name, {"metadata": patch})
            return True
    return False


async def stay_in_cluster(client: Client, ref: JobRef) -> bool:
    """Cancel a job's change of cluster, and return whether it still has a JobSet."""
    if (jobset := await find_jobset(client, ref)) is None:
        return False
    planned, now = Replacement.of(jobset), Entries.of(jobset)
    if planned and planned.entries and now:
        cause = f"The job starts again with {now.entry}."
        planned = replace(planned, cause=cause, entries=replace(planned.entries, current=now.current))
        patch = {
            "uid": jobset["metadata"]["uid"],
            "annotations": {identity.REPLACEMENT_ANNOTATION: json.dumps(asdict(planned))},
        }
        await client.patch("JobSet", ref.namespace, ref.name, {"metadata": patch})
    return True


def describe_choice(need: Need, choice: Choice) -> list[str]:
    """Return the sentences for the log. A replacement's own cause says which entry the job goes on with."""
    if choice.index is not None:
        return choice.skipped
    then = {
        Why.WAITED: "No other entry is better, so it waits where it is.",
        Why.NEVER_STARTS: "No other entry can start either.",
        Why.OUT_OF_MEMORY: "No entry with more memory can be used.",
    }
    return [*choice.skipped, f"{need.cause} {then[need.why]}"]


async def with_entry(client: Client, ref: JobRef, successor: Object, replacement: Replacement) -> Object:
    """Return the stored JobSet of the replacement's entry, as the job's next.

    If that is not stored, the job keeps its entry, since `successor` is all that is left of it.
    """
    assert replacement.entries
    entries = replace(replacement.entries, since=time.time())
    if (jobset := (await stored_jobsets(client, ref)).get(entries.current)) is None:
        return successor
    Handover.of(successor).apply(jobset)
    jobset["metadata"]["annotations"] |= entries.as_annotation()
    jobset["metadata"]["annotations"] |= node_failures.as_annotation(node_failures.stored_failures(successor))
    replacement.avoided.apply(jobset)
    return jobset
