"""Judges what the soak test's jobs did. tests/dags/tasks/soaked.yaml is the job."""

from collections import defaultdict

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
    return count


def restarted_runs(history):
    jobsets = (event["object"] for event in history)
    return {
        _run_id(jobset)
        for jobset in jobsets
        if jobset.get("status", {}).get("restarts")
        or REPLACEMENT_ANNOTATION in jobset["metadata"]["annotations"]
    }


def delete_ended_jobsets(kube, run_id):
    """Delete a task's ended JobSets, so that their pods do not pile up on the nodes. A live JobSet stays."""
    for jobset in kube.get("jobsets"):
        if _run_id(jobset) == run_id and jobset.get("status", {}).get("terminalState"):
            kube("delete", "jobset", jobset["metadata"]["name"], "--ignore-not-found", "--wait=false")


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
