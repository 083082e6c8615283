"""Tests that a job starts again on other nodes when one of its own loses power or is cut off."""

from unittest.mock import AsyncMock

import pytest

from airflow_provider_konduktor._core.jobs.recovery.detection import FaultDetector
from airflow_provider_konduktor.exceptions import JobFailed
from sandbox.waiting import wait_until
from tests.support.training import (
    CRASH,
    HANG,
    live_pods,
    node_of,
    on_whole_nodes,
    training,
    without_checkpoints,
)

SAVED = "saved a checkpoint"


@pytest.mark.parametrize(
    ("lost", "then"),
    [
        pytest.param(0, HANG, id="rank 0, and the other hangs"),
        pytest.param(1, CRASH, id="rank 1, and the other crashes", marks=pytest.mark.slow),
        pytest.param(1, HANG, id="rank 1, and the other hangs", marks=pytest.mark.slow),
        pytest.param(0, CRASH, id="rank 0, and the other crashes", marks=pytest.mark.slow),
    ],
)
def test_a_job_resumes_on_other_nodes_after_a_power_cut_with_no_restart_allowed(
    cluster, kube, launch, lost, then
):
    task = launch(training(then=then)).begin(until=SAVED)
    [first] = kube.get("jobsets")
    node = node_of(kube, lost)
    cluster[node].cut_power()
    job = task.result()
    assert job["result"] == {"attempt": 1, "step": 1}
    assert job["restarts"] == 1
    assert (job["name"], job["uid"]) == (first["metadata"]["name"], first["metadata"]["uid"])
    assert task.lines("stopped answering. ") == [
        f"The node {node}, which ran rank {lost}, has stopped answering. "
        "All ranks start again, as attempt 2. That does not use up max_restarts."
    ]
    assert not task.lines("Attempt 1 failed")
    wait_until(lambda: not kube.names("jobsets,secrets,services"), "the job's objects to go")


@pytest.mark.slow
def test_the_only_rank_resumes_after_two_nodes_are_lost_in_a_row(cluster, kube, launch):
    task = launch(training(until_attempt=2, num_nodes=1)).begin(until=SAVED)
    cluster[node_of(kube, 0)].cut_power()
    task.wait_for(SAVED, count=2)
    second = node_of(kube, 0)
    assert f"The job is running again on {second}, " in task.wait_for("after the fault was noticed")
    cluster[second].partition()
    job = task.result()
    assert job["result"] == {"attempt": 2, "step": 2}
    assert job["restarts"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("slow_rank", "lost"), [(1, 1), (1, 0)], ids=["in setup", "at the barrier"])
def test_a_job_survives_a_loss_before_run(cluster, kube, launch, slow_rank, lost):
    setup = f'[ "$RESTART_ATTEMPT $RANK" != "0 {slow_rank}" ] || {{ echo installing; {HANG}; }}'
    task = launch(without_checkpoints(setup=setup), log_ranks="all").begin(until="installing")
    cluster[node_of(kube, lost)].cut_power()
    assert task.result()["result"] == {"attempt": 1, "step": 0}


@pytest.mark.slow
def test_a_job_survives_the_loss_of_a_node_that_was_still_starting_its_pod(cluster, kube, launch):
    spec = without_checkpoints(job_config={"grace_seconds": 1})
    wait = f"[ $NODE != node-1 ] || {HANG}"
    node_name = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    pulling = {"name": "pulling", "image": "busybox:1.37", "command": ["sh", "-c", wait], "env": [node_name]}
    spec["config"]["kubernetes"]["pod_config"]["spec"]["initContainers"] = [pulling]
    kube("cordon", "node-3")
    task = launch(spec).begin()
    wait_until(
        lambda: sorted(pod["status"]["phase"] for pod in live_pods(kube)) == ["Pending", "Running"], "pods"
    )
    kube("uncordon", "node-3")
    cluster["node-1"].cut_power()
    assert task.result()["result"] == {"attempt": 1, "step": 0}


@pytest.mark.slow
def test_a_node_that_reboots_before_kubernetes_notices_does_not_use_up_max_restarts(cluster, kube, launch):
    task = launch(training(num_nodes=1)).begin(until=SAVED)
    node = node_of(kube, 0)
    cluster[node].cut_power()
    cluster[node].power_on()
    assert task.result()["result"] == {"attempt": 1, "step": 1}
    assert task.lines(f"rank 0 on node {node} was disrupted")
    assert task.lines("(its node rebooted)")


@pytest.mark.slow
def test_a_crash_is_reported_although_another_ranks_node_reboots_afterwards(
    cluster, kube, launch, monkeypatch
):
    # However long the node takes to boot here, it stands for one that is back before it counts as lost.
    monkeypatch.setattr(FaultDetector, "lost_nodes", AsyncMock(return_value={}))
    crash = "until [ -e /go ]; do sleep 0.1; done; exit 7"
    then = f"[ $RANK != 0 ] || {{ {crash}; }}; trap '' TERM; echo ignores SIGTERM; {HANG}"
    spec = without_checkpoints(then, job_config={"grace_seconds": 3600})
    task = launch(spec, log_ranks="all").begin(until="ignores SIGTERM")
    node = node_of(kube, 1)
    [first] = kube.get("pods", "--selector=batch.kubernetes.io/job-completion-index=0")
    kube("exec", first["metadata"]["name"], "--", "touch", "/go", check=False)
    wait_until(lambda: not live_pods(kube), "the Job to fail with rank 0")
    cluster[node].cut_power()
    cluster[node].power_on()
    with pytest.raises(JobFailed) as caught:
        task.result()
    assert (caught.value.rank, caught.value.exit_code) == (0, 7)


@pytest.mark.slow
def test_a_result_that_a_reboot_has_erased_comes_from_the_bucket(cluster, kube, hook):
    def message():
        [pod] = kube.get("pods")
        return pod["status"]["containerStatuses"][0]["state"]["terminated"].get("message")

    job = hook.launch(without_checkpoints(until_attempt=0, num_nodes=1))
    wait_until(lambda: kube.get("jobsets")[0].get("status", {}).get("terminalState"), "the job to end")
    node = cluster[kube.get("pods")[0]["spec"]["nodeName"]]
    assert message()
    node.cut_power()
    node.power_on()
    wait_until(lambda: not message(), "the kubelet to report the pod again")
    assert hook.wait(job.name).result == {"attempt": 0, "step": 0}


@pytest.mark.slow
def test_a_trainer_that_handles_sigterm_and_hangs_does_not_hold_its_node_for_the_grace_period(
    cluster, kube, launch
):
    then = f"trap '' TERM; {HANG}"
    task = launch(training(then=then, job_config={"grace_seconds": 3600})).begin(until=SAVED)
    cluster[node_of(kube, 1)].cut_power()
    assert task.result()["result"] == {"attempt": 1, "step": 1}
    assert task.lines("run did not end, so it is killed")


@pytest.mark.slow
def test_max_restarts_and_the_attempt_keep_counting_across_a_loss(cluster, kube, launch):
    run = f'echo "attempt $RESTART_ATTEMPT runs"; [ $RESTART_ATTEMPT != 1 ] || {HANG}; exit 7'
    task = launch(on_whole_nodes(run, job_config={"max_restarts": 1})).begin(until="attempt 1 runs")
    cluster[node_of(kube, 0)].cut_power()
    with pytest.raises(Exception, match="ended with exit code 7"):
        task.result()
    assert task.lines("] attempt") == [f"[rank 0] attempt {number} runs" for number in range(3)]


@pytest.mark.slow
def test_max_disruptions_limits_the_losses(cluster, kube, launch):
    task = launch(without_checkpoints(job_config={"max_disruptions": 0})).begin(until="attempt 0 runs")
    cluster[node_of(kube, 1)].cut_power()
    with pytest.raises(Exception, match="more restarts than job_config allows"):
        task.result()
