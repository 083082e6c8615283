"""What Warning events and container statuses say of a wait, with no cluster."""

import pytest

from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.wait_reasons import wait_reasons
from airflow_provider_konduktor._core.pods.wait_reasons import messages_by_key
from airflow_provider_konduktor._core.serving.diagnosis import Diagnosis
from airflow_provider_konduktor._core.serving.state import DeploymentState
from tests.support.jobs import driver_and_workers
from tests.support.servers import manifest

THEN = "2026-01-01T00:00:00Z"


def event(message, **fields):
    about = {"uid": "pod", "name": "a-driver-0-0-x"}
    return {"metadata": {"creationTimestamp": THEN}, "involvedObject": about, "message": message} | fields


def reasons(*events, **status):
    jobset = driver_and_workers("a", "", "")
    jobset["metadata"] |= {"namespace": "n", "uid": "job", "creationTimestamp": THEN}
    labels = {"jobset.sigs.k8s.io/jobset-uid": "job", "jobset.sigs.k8s.io/replicatedjob-name": "driver"}
    metadata = {"name": "a-driver-0-0-x", "uid": "pod", "labels": labels, "creationTimestamp": THEN}
    pod = {"metadata": metadata, "spec": {"containers": [{"name": "main"}]}, "status": status}
    return messages_by_key(wait_reasons(JobState(jobset, [(pod, False)], warnings=events)))


def test_an_event_needs_no_reason():
    assert list(reasons(event("odd")).values()) == ["Rank 0 cannot start: Warning: odd"]
    deployment = manifest("v")
    assert list(Diagnosis(DeploymentState(deployment), [event("odd")]).wait_reasons()) == []


def mount(name):
    return event(f'MountVolume.SetUp failed for volume "a": secret "{name}" not found', reason="FailedMount")


def test_causes_that_differ_in_a_names_digit_are_each_told():
    assert reasons(mount("shard-1")).keys() != reasons(mount("shard-2")).keys()
    assert len(reasons(mount("shard-1"), mount("shard-2"))) == 2


def test_a_second_missing_secret_is_told():
    def missing(name):
        waiting = {"reason": "CreateContainerConfigError", "message": f'secret "{name}" not found'}
        return reasons(containerStatuses=[{"name": "main", "state": {"waiting": waiting}}]).keys()

    assert missing("one") != missing("two")


@pytest.mark.parametrize(
    "message",
    ["0/{0} nodes are available: {0} Insufficient cpu.", "exceeded quota: q, used: requests.cpu={0}00m"],
)
def test_a_cause_whose_counts_change_is_told_once(message):
    assert (
        reasons(event(message.format(3), reason="A")).keys()
        == reasons(event(message.format(12), reason="A")).keys()
    )
