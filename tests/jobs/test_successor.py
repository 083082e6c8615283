"""Tests what a JobSet carries over from the one that it replaces, and which storage makes a job wait."""

import json
import subprocess

import pytest

from airflow_provider_konduktor import render
from airflow_provider_konduktor._core.jobs.recovery.renaming import rename_replicated_job
from airflow_provider_konduktor._core.jobs.recovery.successor import successor
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts, next_deadline
from airflow_provider_konduktor._core.jobs.status.node_failures import NodeFailure, bad_nodes, combined
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.run_history import RunHistory
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.work_queue import (
    Item,
    format_items,
    parse_indexes,
    parse_items,
)
from airflow_provider_konduktor._core.manifests.avoided_nodes import REQUIRED, AvoidedNodes
from airflow_provider_konduktor._core.manifests.parts import read_script
from airflow_provider_konduktor._core.manifests.shared_storage import unfenced_storage
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from tests.support.jobs import driver_and_workers, pod_config, pod_of, task


def created(manifest, uid):
    return manifest | {
        "metadata": manifest["metadata"] | {"uid": uid, "creationTimestamp": "1970-01-01T00:00:00Z"}
    }


def test_the_time_limit_and_the_uid_carry_over_two_replacements():
    jobset = created(render(task("true", labels={"maxRunDurationSeconds": "100"}))[-1], "first")
    jobset["metadata"]["annotations"] |= RunHistory(run_seconds=70, until=500).as_annotation()
    for uid in ("second", "third"):
        replacement = Replacement("", 500, 0, 1, 0, lost_nodes=("a",))
        jobset = created(successor(JobState(jobset, ()), replacement, None, None), uid)
    labels = {"jobset.sigs.k8s.io/jobset-uid": "third", "jobset.sigs.k8s.io/replicatedjob-name": "workers"}
    metadata = {"name": "p", "uid": "p", "labels": labels, "creationTimestamp": "1970-01-01T00:16:40Z"}
    pod = {"metadata": metadata, "spec": pod_of(jobset) | {"nodeName": "b"}, "status": {"phase": "Running"}}
    state = JobState(jobset, [(pod, False)])
    deadline = next_deadline(state, Timeouts(), 1010, FirstSeen())
    assert (deadline.at, deadline.failure.kind) == (1030, "JobTimeout")
    assert state.ref.uid == "first"


@pytest.mark.parametrize(
    "own_terms", [[], [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}] * 2]
)
def test_avoided_nodes_are_added_to_every_term_and_can_be_removed_again(own_terms):
    affinity = (
        {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": own_terms}}}} if own_terms else {}
    )
    jobset = json.loads(json.dumps(render(task("true", **pod_config(**affinity)))[-1]))

    def terms():
        return pod_of(jobset)["affinity"]["nodeAffinity"].get(REQUIRED, {}).get("nodeSelectorTerms", [])

    AvoidedNodes(lost=("a",), bad=("b",)).apply(jobset)
    assert [[each["values"] for each in term["matchFields"]] for term in terms()] == [[["a"], ["b"]]] * max(
        len(own_terms), 1
    )
    AvoidedNodes(last_resort=("b",)).apply(jobset)
    assert terms() == [term | {"matchFields": []} for term in own_terms]


def test_only_the_latest_failures_count_and_recording_them_again_changes_nothing():
    seen = [NodeFailure(f"pod-{n}", f"node-{n}", "gpu") for n in range(12)]
    stored = combined(*seen)
    assert list(bad_nodes(stored)) == [f"node-{n}" for n in range(4, 12)]
    assert combined(*stored, *seen) == stored


def test_a_renamed_replicated_job_is_renamed_wherever_the_manifest_refers_to_it():
    jobset = driver_and_workers("own", "ping ${JOBSET}-workers-0-$N; echo my-workers-0", "true")
    jobset["spec"] |= {
        "coordinator": {"replicatedJob": "workers"},
        "successPolicy": {"targetReplicatedJobs": ["workers"]},
    }
    jobset["spec"]["replicatedJobs"][0]["dependsOn"] = [{"name": "workers", "status": "Ready"}]
    pod_of(jobset)["containers"][0]["env"] = [{"name": "PEER", "value": "own-workers-0-1.own"}]
    rename_replicated_job(jobset, "workers", 1)
    rename_replicated_job(jobset, "workers-r1", 2)
    assert json.dumps(jobset).count("workers-r2") == 6
    assert json.dumps(jobset).replace("workers-r2", "").count("workers") == 1


def test_a_renamed_queue_of_the_largest_size_is_accepted_by_jobset(kube):
    jobset = render(task("true", name="n" * 60, job_config={"completions": 100_000}))[-1]
    rename_replicated_job(jobset, "workers", 12)
    assert kube.accepts(jobset)


def test_the_entrypoint_finds_the_item_and_the_counts_that_python_listed():
    items = [Item(0, 2, 1), Item(7, 1), Item(8, 1), Item(9, 1, 1), Item(10), Item(11), Item(99_999)]
    assert parse_items(format_items(items)) == tuple(items)
    script = (
        read_script("attempt.sh") + '_k_number_attempt; _k_is_past_limits; echo "$? $RANK $RESTART_ATTEMPT"'
    )
    env = {"RESTART_ATTEMPT": "0", "_KONDUKTOR_ATTEMPT": "0", "_KONDUKTOR_ITEM_FAILURES": "1"}
    env |= {
        "_KONDUKTOR_ITEMS": format_items(items),
        "_KONDUKTOR_LAST_ATTEMPT": "9",
        "_KONDUKTOR_MAX_RESTARTS": "1",
    }
    for index, item in enumerate(items):
        env |= dict.fromkeys(("RANK", "_KONDUKTOR_RANK"), str(index))
        printed = subprocess.check_output(["/bin/sh", "-c", script], env=env, text=True)
        may_run, number, attempt = map(int, printed.split())
        assert (may_run, number, attempt) == (item.failures == 0, item.number, item.attempts + 1)


@pytest.mark.parametrize(("text", "indexes"), [("", []), ("0", [0]), ("1,3-5,7", [1, 3, 4, 5, 7])])
def test_a_jobs_completed_indexes_are_parsed(text, indexes):
    assert list(parse_indexes(text)) == indexes


def mounting(source, **mount):
    container = {"name": "konduktor-container", "volumeMounts": [{"name": "v", "mountPath": "/v", **mount}]}
    return pod_config(volumes=[{"name": "v", **source}], containers=[container])


@pytest.mark.parametrize(
    ("keys", "storage"),
    [
        ({}, None),
        ({"volumes": {"/data": "datasets"}}, "the volume at /data"),
        ({"volumes": {"/data": {"name": "datasets", "read_only": True}}}, None),
        ({"volumes": {"/data": "datasets"}, "job_config": {"wait_for_lost_pods": False}}, None),
        ({"volumes": {"/data": {"size": 1}}}, "the volume at /data"),
        (
            {
                "file_mounts": {"/b": {"source": "s3://b", "mode": "MOUNT"}},
                "config": {"kubernetes": {"privileged_mounts": True}},
            },
            "a mounted bucket",
        ),
        (mounting({"nfs": {"server": "a", "path": "/"}}), "the volume at /v"),
        (mounting({"nfs": {"server": "a", "path": "/", "readOnly": True}}), None),
        (mounting({"hostPath": {"path": "/fsx"}}), "the volume at /v"),
        (mounting({"hostPath": {"path": "/fsx"}}, readOnly=True), None),
        (mounting({"hostPath": {"path": "/dev/infiniband"}}), None),
    ],
)
def test_a_job_waits_for_a_lost_pod_only_if_that_pod_can_write_to_shared_storage(keys, storage):
    assert unfenced_storage(render(task("true", **keys))[-1]) == storage


def test_a_manifest_may_say_that_it_does_not_wait():
    manifest = driver_and_workers("own", "true", "true")
    pod_of(manifest)["volumes"] = [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
    pod_of(manifest)["containers"][0]["volumeMounts"] = [{"name": "v", "mountPath": "/v"}]
    assert unfenced_storage(render(manifest)[-1]) == "the volume at /v"
    manifest["metadata"]["annotations"] = {"airflow-provider-konduktor/wait-for-lost-pods": "false"}
    assert unfenced_storage(render(manifest)[-1]) is None
