"""Tests deadlines and diagnoses on objects that were recorded from a real cluster and then edited."""

import copy
import time

import pytest

from airflow_provider_konduktor._core.jobs.status import deadlines
from airflow_provider_konduktor._core.jobs.status.failure import diagnose
from airflow_provider_konduktor._core.jobs.status.ranks import merge_update
from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import ATTEMPT_LABEL, POD_INDEX
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from tests.support.recordings import SOURCES, one_rank_finished, state

NEXT_DAY = "2100-01-01T00:00:00Z"


@pytest.fixture(params=SOURCES)
def running(request):
    return one_rank_finished(request)


def next_deadline(state):
    return deadlines.next_deadline(
        state, deadlines.Timeouts(queue=100, startup=1000), time.time(), FirstSeen()
    )


def unplaced(pod, index=0, attempt=0):
    pod = copy.deepcopy(pod) | {"status": {"phase": "Pending"}}
    del pod["spec"]["nodeName"]
    pod["metadata"]["creationTimestamp"] = NEXT_DAY
    pod["metadata"]["annotations"][POD_INDEX] = str(index)
    pod["metadata"]["labels"][ATTEMPT_LABEL] = str(attempt)
    return pod


def test_a_job_whose_finished_pods_were_collected_has_no_deadline(running):
    jobset, first, second = running
    assert (state(jobset, first).phase, next_deadline(state(jobset, first))) == ("Running", None)
    del jobset["status"]
    assert next_deadline(state(jobset, first)) is None
    # The third pod of a work queue waits for a node, and the first two are gone.
    assert next_deadline(state(jobset, unplaced(second, index=2))) is None


def test_each_timeout_counts_from_its_own_attempt(running):
    jobset, first, second = running
    created = parse_time(jobset["metadata"]["creationTimestamp"])
    assert next_deadline(state(jobset, unplaced(first))).at == created + 100
    half_placed = state(jobset, first, unplaced(second, index=1))
    assert next_deadline(half_placed).at == half_placed.scheduled_at + 1000
    jobset["status"] = {"restarts": 1}
    assert next_deadline(state(jobset)) is None
    assert next_deadline(state(jobset, unplaced(first, attempt=1))).at == parse_time(NEXT_DAY) + 100


def test_a_rank_whose_node_died_is_blamed_instead_of_the_peer_that_then_crashed(running):
    jobset, lost, peer = running
    peer["status"]["phase"] = "Failed"
    peer["status"]["containerStatuses"][0]["state"]["terminated"] |= {"exitCode": 1, "message": ""}
    assert diagnose(state(jobset, lost, peer), 0, {}).rank == 1
    # This is the only change that the node controller makes to the pods of a node that stops reporting.
    condition(lost, "Ready")["status"] = "False"
    failure = diagnose(state(jobset, lost, peer), 0, {})
    assert (failure.kind, failure.rank) == ("JobDisrupted", 0)
    assert "its node stopped answering" in failure.summary


def test_a_deleted_pod_counts_as_disrupted_though_the_kubelet_resets_its_deletion_timestamp(running):
    jobset, pod, _ = running

    def deleted(stamp, grace):
        dates = {"deletionTimestamp": f"2100-01-01T00:00:{stamp}Z", "deletionGracePeriodSeconds": grace}
        return copy.deepcopy(pod) | {"metadata": pod["metadata"] | dates}

    terminating, last = deleted(30, grace=30), deleted(31, grace=0)
    last["status"]["phase"] = "Failed"
    killed = {"exitCode": 137, "finishedAt": "2100-01-01T00:00:30Z"}
    last["status"]["containerStatuses"][0]["state"] = {"terminated": killed}
    assert (
        diagnose(state(jobset, merge_update(merge_update(terminating, last), last)), 0, {}).kind
        == "JobDisrupted"
    )
    assert diagnose(state(jobset, merge_update(pod, last)), 0, {}).kind == "JobFailed"


def test_queue_timeout_starts_again_when_a_work_queue_is_resumed(running):
    jobset, _, done = running
    del jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"][0]["env"]
    jobset["status"] = {
        "conditions": [{"type": "Suspended", "status": "False", "lastTransitionTime": NEXT_DAY}]
    }
    assert next_deadline(state(jobset, done, unplaced(done, index=2))).at == parse_time(NEXT_DAY) + 100
