"""Judges what the soak test's jobs did. tests/dags/tasks/soaked.yaml is the job."""

from collections import Counter, defaultdict

from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors, Replacement
from airflow_provider_konduktor._core.kube.locations import Location
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.manifests.identity import JOB_UID_LABEL, PREFIX, REPLACEMENT_ANNOTATION

# The kind of failure that the task must report for each way in which a job ends.
FAILURE_OF_ENDING = {"completes": None, "fails": "JobFailed", "hangs": "JobStalled"}


def _run_id(jobset):
    return jobset["metadata"]["annotations"][PREFIX + "run-id"]


def replaces_another(jobset):
    return JOB_UID_LABEL in jobset["metadata"].get("labels", {})


def duplicates(history, endings):
    """Return the number of duplicate JobSets in `history`.

    A JobSet may replace one of the same job that has been deleted. A task may start another job only after
    its previous one has failed, or has hung and been deleted.
    """
    count, latest = 0, defaultdict(dict)
    for event in history:
        jobset = event["object"]
        run_id, uid = _run_id(jobset), jobset["metadata"]["uid"]
        job = jobset["metadata"].get("labels", {}).get(JOB_UID_LABEL, uid)
        known_uid, known_ends = latest[run_id].get(job, (None, {"DELETED"}))
        if uid != known_uid:
            allowed_end = {"fails": "Failed", "hangs": "DELETED"}.get(endings[run_id])
            others = (ends for other, (_, ends) in latest[run_id].items() if other != job)
            count += "DELETED" not in known_ends or any(allowed_end not in ends for ends in others)
        latest[run_id][job] = uid, {event["type"], jobset.get("status", {}).get("terminalState") or "live"}
        if event["type"] == "DELETED" and _moves_to(jobset) not in (None, _connection(jobset)):
            del latest[run_id][job]  # `in_two_clusters` and `forks` judge it from here on.
    return count


def _connection(jobset):
    return Entries.of(jobset).entry.connection if Entries.of(jobset) else None


def _moves_to(jobset):
    planned = Replacement.of(jobset)
    return planned.entries.entry.connection if planned and planned.entries else None


def fallbacks(jobsets):
    """Count the JobSets that took another entry than the one before them, by whether the cluster changed."""
    last = ((each, Predecessors.of(each)) for each in jobsets.values())
    moves = (
        (each, jobsets[earlier.last_uid]) for each, earlier in last if earlier and earlier.replacement.entries
    )
    return Counter(
        "within a cluster" if _connection(new) == _connection(old) else "between clusters"
        for new, old in moves
    )


def forks(jobsets):
    """Return the UIDs of the JobSets that were replaced by more than one other, in any cluster."""
    replaced = Counter(earlier.last_uid for earlier in map(Predecessors.of, jobsets.values()) if earlier)
    return [uid for uid, count in replaced.items() if count > 1]


def in_two_clusters(before, other, after):
    """Return the runs that had a live JobSet in one cluster before and after they had one in the other."""

    def live(jobsets):
        return {
            (_run_id(each), each["metadata"]["uid"])
            for each in jobsets
            if not each.get("status", {}).get("terminalState")
        }

    return {run for run, _ in live(before) & live(after)} & {run for run, _ in live(other)}


def restarted_runs(history):
    jobsets = (event["object"] for event in history)
    return {
        _run_id(jobset)
        for jobset in jobsets
        if jobset.get("status", {}).get("restarts")
        or REPLACEMENT_ANNOTATION in jobset["metadata"]["annotations"]
    }


def delete_ended_jobsets(home, west, run_id):
    """Delete a task's ended JobSets, so that their pods do not pile up on the nodes. A live JobSet stays."""
    for kube, jobset in ((each, item) for each in (home, west) for item in each.get("jobsets")):
        if _run_id(jobset) == run_id and jobset.get("status", {}).get("terminalState"):
            kube("delete", "jobset", name := jobset["metadata"]["name"], "--ignore-not-found", "--wait=false")
            for location in filter(None, map(Location.of, home.get("services"))):
                if location.name == name and kube is west:
                    home("delete", "service", location.metadata["name"], "--ignore-not-found")


def terminating(kube):
    return [pod["metadata"]["name"] for pod in kube.get("pods") if "deletionTimestamp" in pod["metadata"]]


def orphans(kube):
    """Return the names of the objects that still run or would never be deleted, once all tasks have ended."""
    jobsets = [item for item in kube.get("jobsets") if not item.get("status", {}).get("terminalState")]
    pods = [item for item in kube.get("pods") if item["status"]["phase"] in ("Pending", "Running")]
    unowned = [item for item in kube.get("secrets,services") if not item["metadata"].get("ownerReferences")]
    # The Service named bucket is the test's own.
    return [name for item in (*jobsets, *pods, *unowned) if (name := item["metadata"]["name"]) != "bucket"]


def has_right_outcome(task, ending):
    state, xcoms, kind = task.record()["state"], task.xcoms(), FAILURE_OF_ENDING[ending]
    if kind is None:
        return state == "success" and xcoms.get("result.job") == xcoms["name"]
    failure = xcoms.get("failure", {})
    expected = ("failed", kind, 7 if ending == "fails" else None)
    return (state, failure.get("kind"), failure.get("exit_code")) == expected


def has_right_outputs(task, nodes, s3):
    """Return whether `output_uri` has just one file from each rank of the run that gave the result."""
    xcoms = task.xcoms()
    if task.record()["state"] != "success":
        return True
    run, texts = xcoms.get("result.run"), s3.texts(xcoms["output_uri"])
    return bool(texts.pop("result.json", None)) and texts == {
        f"rank{n}-{run}": f"{run}\n" for n in range(nodes)
    }


def restored_rightly(restores):
    """Return whether every run restored what it should. `restores` has what each pod found, by RUN-RANK-POD.

    All ranks of a run find the same whole checkpoint. That is either the one that the run before it restored,
    or one that the run before it saved. Anything else is lost progress, or a late save of a replaced run.
    """
    by_run = defaultdict(set)
    for name, text in restores.items():
        by_run[name[:7]].add(text)
    last_run, last_text, lineages = None, "", set()
    for run, texts in sorted(by_run.items()):
        text, *others = texts
        lines = text.splitlines()
        is_whole = not lines or (len(lines) == 2 and lines[0] == lines[1])
        lineage, author, _ = lines[0].split() if lines and is_whole else (None, None, None)
        lineages |= {lineage} - {None}
        if others or not is_whole or len(lineages) > 1 or not (text == last_text or author == last_run):
            return False
        last_run, last_text = run, text
    return bool(restores)
