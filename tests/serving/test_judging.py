"""What is read from a Deployment's objects, with no cluster."""

import pytest

from airflow_provider_konduktor.jobs.obstacles import waits_of
from airflow_provider_konduktor.jobs.sightings import Sightings
from airflow_provider_konduktor.serving.diagnosis import Diagnosis
from airflow_provider_konduktor.serving.record import Record, Rollout, Terms
from airflow_provider_konduktor.serving.routes import gaps
from airflow_provider_konduktor.serving.state import DeploymentState, Replica, template_digest
from tests.support.servers import manifest, service


@pytest.mark.parametrize(("min_ready", "due"), [(0, 1060), (300, 1360)])
def test_the_time_that_a_pod_must_stay_ready_is_not_taken_from_startup_timeout(min_ready, due):
    rollout, deployment = Rollout(id="a", terms=Terms(timeout=60), started_at=1000), manifest("one")
    deployment["metadata"] |= {"generation": 1, "annotations": Record(new=rollout).annotation}
    deployment["spec"]["minReadySeconds"] = min_ready
    assert Diagnosis(DeploymentState(deployment), []).next_fault(rollout, Sightings(), 1001).at == due


@pytest.mark.parametrize(
    ("old", "new", "app", "misfit"),
    [
        (8000, 8000, "web", None),
        ("http", "http", "web", None),
        (9000, "http", "web", None),
        (8000, "http", "web", "port"),
        ("gone", "http", "web", "port"),
        (9000, 9000, "earlier", "labels"),
    ],
)
def test_a_service_that_would_miss_the_new_pods_is_warned_of(old, new, app, misfit):
    deployment, live, wanted = manifest("one"), service(app=app), service()
    deployment["spec"]["template"]["spec"]["containers"][0]["ports"] = [
        {"name": "http", "containerPort": 9000}
    ]
    live["spec"]["ports"][0]["targetPort"], wanted["spec"]["ports"][0]["targetPort"] = old, new
    told = [each.partition(",")[0] for each in gaps({("Service", "web"): live}, [wanted], deployment)]
    assert told == ([f"The Service web does not fit the new pods' {misfit}"] if misfit else [])


@pytest.mark.parametrize(
    ("completed", "same_template", "at", "has_served"),
    [
        ("web-new", False, "00:16:40", True),
        ("web-old", False, "00:20:00", False),
        ("web-new", True, "00:16:40", False),
        ("web-new", True, "00:20:00", True),
    ],
)
def test_only_this_rollouts_completion_counts(completed, same_template, at, has_served):
    deployment = manifest("one")
    rollout = Rollout(id="a", started_at=1000, replaces=template_digest(deployment) if same_template else "x")
    deployment["metadata"] |= {"generation": 1, "annotations": Record(new=rollout).annotation}
    progress = {
        "type": "Progressing",
        "reason": "NewReplicaSetAvailable",
        "message": f'ReplicaSet "{completed}" has successfully progressed.',
        "lastUpdateTime": f"1970-01-01T{at}Z",
    }
    deployment["status"] = {"observedGeneration": 1, "conditions": [progress]}
    replica_set = {"metadata": {"name": "web-new"}, "spec": deployment["spec"]}
    assert DeploymentState(deployment, [replica_set]).has_served == has_served


def test_what_a_hook_printed_is_not_shown():
    waiting = {"reason": "PostStartHookError", "message": "a-secret-key"}
    pod = {"status": {"containerStatuses": [{"state": {"waiting": waiting}}]}}
    assert waits_of(Replica(0, pod, False)) == [
        ("PostStartHookError", "`kubectl describe pod` shows what the hook printed.")
    ]
