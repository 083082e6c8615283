"""Tests that a job leaves a node that answers but makes it fail."""

import time

import pytest

from airflow_provider_konduktor import JobFailed
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.nodes import XID_79
from tests.support.training import HANG, node_of, on_whole_nodes

pytestmark = pytest.mark.slow
GPU_FAULT = f'echo "{XID_79}"; exit 1'


def failing_on_node_1(failure, **keys):
    """Return a job that the scheduler puts on node-1 whenever it may, and that fails there."""
    spec = on_whole_nodes(
        f'echo "on $KONDUKTOR_NODENAME"; [ $KONDUKTOR_NODENAME != node-1 ] || {{ {failure}; }}', **keys
    )
    on_node_1 = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-1"]}]
    }
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": on_node_1}]
    }
    spec["config"]["kubernetes"]["pod_config"]["spec"]["affinity"] = {"nodeAffinity": preferred}
    return spec


def runs_on_node_1(task):
    return len(task.lines("] on node-1"))


@pytest.mark.parametrize(
    ("failure", "failures", "why"),
    [
        (GPU_FAULT, 1, "a rank's log there showed a GPU fault"),
        ("exit 1", 2, "a rank there was twice the first to fail"),
    ],
    ids=["a GPU fault", "two failures"],
)
def test_the_next_attempt_avoids_the_node(launch, failure, failures, why):
    task = launch(failing_on_node_1(failure, job_config={"max_restarts": failures})).begin()
    assert task.result()["restarts"] == failures
    assert runs_on_node_1(task) == failures
    assert task.lines("It avoids") == [f"It avoids the node node-1, because {why}."]


@pytest.mark.parametrize(
    ("failure", "failures"), [(GPU_FAULT, 1), ("exit 1", 2)], ids=["a GPU fault", "two failures"]
)
def test_the_next_retry_avoids_the_node(launch, failure, failures):
    task = launch(failing_on_node_1(failure), retries=failures, on_finish_action="delete")
    for _ in range(failures):
        with pytest.raises(JobFailed):
            task.begin().result()
    assert task.begin().result()["state"] == "Completed"
    assert runs_on_node_1(task) == failures


def test_a_pod_that_cannot_start_on_one_node_moves_to_another(cluster, launch):
    network = cluster.layout.run / "node-1" / "cni" / "pods.conflist"
    working = network.read_text()
    # The node stays ready, and its network plugin has no address to give.
    network.write_text(working.replace("10.245.1.0/24", "10.245.1.0/32"))
    try:
        task = launch(failing_on_node_1("exit 1", num_nodes=2)).begin()
        assert task.result()["restarts"] == 1
    finally:
        network.write_text(working)
    [line] = task.lines("It avoids the node node-1, because a pod could not start there.")
    assert "FailedCreatePodSandBox" in line


def test_a_job_that_does_not_fit_without_the_bad_node_runs_there_again(launch):
    failure = f"[ $RESTART_ATTEMPT != 0 ] || {{ {GPU_FAULT}; }}"
    spec = failing_on_node_1(failure, num_nodes=3, job_config={"max_restarts": 1, "max_disruptions": 0})
    spec["run"] += "; [ $RESTART_ATTEMPT != 0 ] || sleep 999"
    task = launch(spec).begin()
    assert task.result()["restarts"] == 1
    assert task.lines("The job does not fit without node-1, so it may run there after all.")


def test_a_work_queue_stops_giving_items_to_a_node_with_a_gpu_fault(launch):
    spec = failing_on_node_1(GPU_FAULT, num_nodes=2, job_config={"completions": 6, "max_restarts": 1})
    spec["run"] += '; sleep 2; echo "finished $RANK"'
    task = launch(spec, log_ranks="all").begin()
    assert task.result()["state"] == "Completed"
    assert sorted(line.split()[-1] for line in task.lines("] finished")) == [str(item) for item in range(6)]
    assert runs_on_node_1(task) <= 2


def test_a_job_waits_for_a_good_node_that_is_only_busy(kube, hook, launch):
    kube("cordon", "node-1", "node-3")
    other = hook.launch(on_whole_nodes(HANG))
    node_of(kube, 0)
    kube("uncordon", "node-1")
    task = launch(failing_on_node_1(GPU_FAULT, job_config={"max_restarts": 1})).begin(until="has no node")
    due = time.time() + 3 * timings.scale_up_reaction
    wait_until(lambda: time.time() > due, "the time at which it would have gone back to the bad node")
    hook.delete(other.name)
    assert task.result()["restarts"] == 1
    assert runs_on_node_1(task) == 1
