"""Tests what the provider concludes from a Deployment's objects. These tests need no cluster."""

import pytest

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.pods.wait_reasons import container_waits
from airflow_provider_konduktor._core.serving import service_check
from airflow_provider_konduktor._core.serving.diagnosis import Diagnosis
from airflow_provider_konduktor._core.serving.history import Rollout, RolloutHistory, RolloutPolicy
from airflow_provider_konduktor._core.serving.replica import Replica
from airflow_provider_konduktor._core.serving.state import DeploymentState, template_digest
from tests.support.servers import manifest, service


@pytest.mark.parametrize(("min_ready", "due"), [(0, 1060), (300, 1360)])
def test_min_ready_seconds_does_not_count_against_startup_timeout(min_ready, due):
    rollout, deployment = Rollout(id="a", terms=RolloutPolicy(timeout=60), started_at=1000), manifest("one")
    deployment["metadata"] |= {"generation": 1, "annotations": RolloutHistory(new=rollout).annotation}
    deployment["spec"]["minReadySeconds"] = min_ready
    assert Diagnosis(DeploymentState(deployment), []).next_fault(rollout, FirstSeen(), 1001).at == due


def test_a_slow_controller_does_not_fail_a_rollout_whose_pods_were_ready_in_time():
    rollout, deployment = Rollout(id="a", terms=RolloutPolicy(timeout=1), started_at=1000), manifest("one")
    deployment["metadata"] |= {"generation": 2, "annotations": RolloutHistory(new=rollout).annotation}
    replica_set = {"metadata": {"uid": "set"}, "spec": deployment["spec"]}
    then = "1970-01-01T00:00:00Z"
    pod = {
        "metadata": {"name": "p", "creationTimestamp": then, "ownerReferences": [{"uid": "set"}]},
        "spec": {"nodeName": "node"},
        "status": {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": then}]},
    }
    state = DeploymentState(deployment, [replica_set], [pod])
    assert Diagnosis(state, []).next_fault(rollout, FirstSeen(), 1002).at == 1091


def routed(before, after, old_port=8000, new_app="web"):
    """Return what each Service warning is about, "port" or "labels", if the new pods' port "http" is 9000."""
    old, new = (
        manifest("v", app, port)["spec"]["template"] for app, port in (("web", old_port), (new_app, 9000))
    )
    for template, port in ((old, old_port), (new, 9000)):
        template["spec"]["containers"][0]["ports"] = [{"name": "http", "containerPort": port}]
    live, wanted = service(), service(app=new_app)
    live["spec"]["ports"][0]["targetPort"], wanted["spec"]["ports"][0]["targetPort"] = before, after
    return [each.partition(",")[0].rpartition(" ")[2] for each in service_check.check(live, wanted, old, new)]


def test_a_service_that_would_miss_the_new_pods_during_the_rollout_gets_a_warning():
    assert routed("http", "http") == routed(9000, "http", old_port=9000) == []
    assert routed(8000, "http") == routed(8000, 9000) == ["port"]
    assert routed("http", "http", new_app="other") == ["labels"]
    assert routed(9999, "http") == []  # The old targetPort was wrong, and the change fixes it.


def test_a_service_that_would_leave_a_working_port_for_an_unknown_one_is_refused():
    with pytest.raises(SpecError, match="from the pods' port 9000 to 9999"):
        routed("http", 9999)


@pytest.mark.parametrize(
    ("completed", "same_template", "at", "has_served"),
    [
        ("web-new", False, "00:16:40", True),
        ("web-old", False, "00:20:00", False),
        ("web-new", True, "00:16:40", False),
        ("web-new", True, "00:20:00", True),
    ],
)
def test_has_served_counts_only_the_completion_of_the_current_rollout(
    completed, same_template, at, has_served
):
    deployment = manifest("one")
    rollout = Rollout(id="a", started_at=1000, replaces=template_digest(deployment) if same_template else "x")
    deployment["metadata"] |= {"generation": 1, "annotations": RolloutHistory(new=rollout).annotation}
    progress = {
        "type": "Progressing",
        "reason": "NewReplicaSetAvailable",
        "message": f'ReplicaSet "{completed}" has successfully progressed.',
        "lastUpdateTime": f"1970-01-01T{at}Z",
    }
    deployment["status"] = {"observedGeneration": 1, "conditions": [progress]}
    replica_set = {"metadata": {"name": "web-new"}, "spec": deployment["spec"]}
    assert DeploymentState(deployment, [replica_set]).has_served == has_served


def test_the_output_of_a_failed_post_start_hook_is_not_shown():
    waiting = {"reason": "PostStartHookError", "message": "a-secret-key"}
    pod = {"status": {"containerStatuses": [{"state": {"waiting": waiting}}]}}
    assert container_waits(Replica(pod)) == [
        ("PostStartHookError", "`kubectl describe pod` shows what the hook printed.")
    ]


@pytest.mark.parametrize(
    ("restarts", "ran_until", "now", "is_up"),
    [
        (2, "00:00:08", 70, False),
        (2, "00:00:08", 180, True),
        (1, "00:00:08", 70, True),
        (9, "00:10:00", 70, True),
    ],
)
def test_a_pod_between_two_crashes_of_a_loop_is_not_up(restarts, ran_until, now, is_up):
    last_run = {"startedAt": "1970-01-01T00:00:00Z", "finishedAt": f"1970-01-01T{ran_until}Z"}
    status = {"restartCount": restarts, "state": {"running": {}}, "lastState": {"terminated": last_run}}
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": "1970-01-01T00:01:00Z"}
    pod = {"metadata": {}, "status": {"conditions": [ready], "containerStatuses": [status]}}
    assert Replica(pod).is_up(now) is is_up


@pytest.mark.parametrize(
    ("containers_ready", "since", "has_stopped"),
    [("False", "00:00:00", False), ("False", "00:00:30", True), ("True", "00:00:20", False)],
    ids=["loading", "failing its probe", "on a lost node"],
)
def test_only_a_pod_whose_containers_were_ready_has_stopped_being_ready(containers_ready, since, has_stopped):
    conditions = [
        {"type": "Ready", "status": "False", "lastTransitionTime": "1970-01-01T00:00:40Z"},
        {"type": "ContainersReady", "status": containers_ready, "lastTransitionTime": f"1970-01-01T{since}Z"},
    ]
    statuses = [{"state": {"running": {"startedAt": "1970-01-01T00:00:05Z"}}}]
    spec = manifest("one")["spec"]["template"]["spec"]
    pod = {"spec": spec, "status": {"conditions": conditions, "containerStatuses": statuses}}
    assert Replica(pod).stopped_being_ready is has_stopped


def test_a_pod_that_is_unready_for_a_moment_does_not_fail_the_watch():
    rollout, deployment = Rollout(id="a", terms=RolloutPolicy(watch_seconds=60)), manifest("one")
    deployment["metadata"] |= {"generation": 1, "annotations": RolloutHistory(new=rollout).annotation}
    replica_set = {"metadata": {"uid": "set"}, "spec": deployment["spec"]}
    start, flap = "1970-01-01T00:00:05Z", "1970-01-01T00:00:30Z"
    status = {
        "conditions": [{"type": "ContainersReady", "status": "False", "lastTransitionTime": flap}],
        "containerStatuses": [{"name": "theirs", "state": {"running": {"startedAt": start}}}],
    }
    metadata = {"name": "p", "uid": "p", "creationTimestamp": start, "ownerReferences": [{"uid": "set"}]}
    pod = {
        "metadata": metadata,
        "spec": deployment["spec"]["template"]["spec"] | {"nodeName": "n"},
        "status": status,
    }
    fault = Diagnosis(DeploymentState(deployment, [replica_set], [pod]), []).next_fault(
        rollout, FirstSeen(), 30
    )
    assert (fault.reason, fault.at) == ("NotReady", 34)
