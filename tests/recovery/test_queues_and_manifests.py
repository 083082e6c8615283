"""Tests the loss of a node under a work queue, under Kueue, and under a team's own JobSet."""

import json
from collections import Counter

import pytest

from airflow_provider_konduktor import JobFailed
from sandbox.waiting import wait_until
from tests.support.accounts import role
from tests.support.jobs import driver_and_workers, pod_of
from tests.support.queues import fresh_queue
from tests.support.training import HANG, WHOLE_NODE, live_pods, node_of, on_whole_nodes, training

pytestmark = pytest.mark.slow


def runs_of_items(task):
    return Counter(line.partition("] ")[2] for line in task.lines("] item "))


@pytest.mark.parametrize("nodes", [3, 2], ids=["the others go on", "new items wait"])
def test_a_lost_node_runs_only_its_item_again(cluster, kube, launch, s3, nodes):
    run = f"""
        echo "item $RANK attempt $RESTART_ATTEMPT"
        [ "$RANK $RESTART_ATTEMPT" != "2 0" ] || {HANG}
        [ $RANK != 3 ] || until rclone -q lsf {s3.url} | grep -qx go; do sleep 0.3; done
        [ $RANK != 1 ] || exit 7
        echo $RANK > $KONDUKTOR_OUTPUT_DIR/item-$RANK
    """
    spec = on_whole_nodes(run, num_nodes=nodes, job_config={"completions": 12})
    task = launch(spec, log_ranks="all").begin(until="item 2 attempt 0")
    task.wait_for("item 3 attempt 0")
    cluster[node_of(kube, 2)].cut_power()
    task.wait_for("New items wait" if nodes == 2 else "The other items go on")
    s3.put("go", b"")
    with pytest.raises(JobFailed, match="item 1 did not succeed, and the others have run") as caught:
        task.result()
    assert (caught.value.rank, caught.value.exit_code) == (1, 7)
    assert runs_of_items(task) == Counter([*(f"item {n} attempt 0" for n in range(12)), "item 2 attempt 1"])
    [name] = kube.names("jobsets")
    assert s3.texts(f"{s3.url}/outputs/{name}") == {f"item-{n}": f"{n}\n" for n in range(12) if n != 1}
    assert bool(task.lines("New items wait")) == (nodes == 2)


@pytest.mark.parametrize("reboots", [True, False], ids=["a reboot", "a power cut"])
def test_a_queue_keeps_the_result_of_item_0_although_its_pod_is_deleted(cluster, kube, launch, reboots):
    run = f"""
        echo "item $RANK attempt $RESTART_ATTEMPT"
        [ "$RANK $RESTART_ATTEMPT" != "2 0" ] || {HANG}
        [ $RANK != 0 ] || echo '{{"from": 0}}' > $KONDUKTOR_OUTPUT_DIR/result.json
    """
    task = launch(on_whole_nodes(run, num_nodes=2, job_config={"completions": 3}), log_ranks="all")
    task.begin(until="item 2 attempt 0")
    wait_until(lambda: len(live_pods(kube)) == 1, "the other items to finish")
    kube("delete", "pods", "--selector=batch.kubernetes.io/job-completion-index=0")
    node = node_of(kube, 2)
    cluster[node].cut_power()
    if reboots:
        cluster[node].power_on()
    job = task.result()
    assert job["result"] == {"from": 0}
    assert (job["num_nodes"], job["restarts"]) == (2, 1)
    assert runs_of_items(task) == Counter([*(f"item {n} attempt 0" for n in range(3)), "item 2 attempt 1"])


def test_an_items_failures_keep_counting_across_a_loss(cluster, kube, launch):
    run = f"""
        echo "item $RANK attempt $RESTART_ATTEMPT"
        case "$RANK $RESTART_ATTEMPT" in "1 1") {HANG} ;; 1*) exit 7 ;; esac
    """
    spec = on_whole_nodes(run, num_nodes=2, job_config={"completions": 3, "max_restarts": 1})
    task = launch(spec, log_ranks="all").begin(until="item 1 attempt 1")
    cluster[node_of(kube, 1)].cut_power()
    with pytest.raises(JobFailed, match="item 1 did not succeed") as caught:
        task.result()
    assert (caught.value.exit_code, caught.value.last_lines) == (7, ["item 1 attempt 2"])
    assert runs_of_items(task) == Counter(
        ["item 0 attempt 0", "item 2 attempt 0", *(f"item 1 attempt {n}" for n in range(3))]
    )


@pytest.mark.parametrize("may_read_jobs", [True, False], ids=["the shipped role", "the released role"])
def test_an_item_stays_finished_although_no_monitor_saw_its_pod(cluster, kube, hook, may_read_jobs):
    if not may_read_jobs:
        rules = [rule for rule in role("jobs")["rules"] if rule["apiGroups"] != ["batch"]]
        kube("patch", "role", "airflow-konduktor-jobs", "--patch", json.dumps({"rules": rules}))
    run = f'[ "$RANK $RESTART_ATTEMPT" != "2 0" ] || {HANG}'
    job = hook.launch(on_whole_nodes(run, num_nodes=2, job_config={"completions": 3}))
    node = node_of(kube, 2)
    wait_until(lambda: len(live_pods(kube)) == 1, "the other items to finish")
    kube("delete", "pods", "--selector=batch.kubernetes.io/job-completion-index=1")
    cluster[node].cut_power()
    assert hook.wait(job.name, timeout=240).restarts == 1
    [entry] = kube.get("jobsets")[0]["spec"]["replicatedJobs"]
    assert entry["template"]["spec"]["completions"] == (1 if may_read_jobs else 2)


def test_a_queued_job_is_admitted_again_and_frees_its_quota_while_it_has_no_spare_node(
    cluster, kube, kueue, launch
):
    with fresh_queue(kube, 16, "nvidia.com/gpu") as queue:
        kube("cordon", "node-3")
        labels = {"kueue.x-k8s.io/queue-name": queue.name}
        task = launch(training(labels=labels), on_finish_action="keep").begin(until="saved a checkpoint")
        cluster[node_of(kube, 1)].cut_power()
        task.wait_for("There is no spare node")
        wait_until(lambda: queue.admitted() == 0, "the quota to be free")
        kube("uncordon", "node-3")
        job = task.result()
        assert job["result"] == {"attempt": 1, "step": 1}
        [workload] = kube.get("workloads")
        assert "nodeSelector" not in workload["spec"]["podSets"][0]["template"]["spec"]


def own_jobset(driver, **spec):
    """Return a JobSet whose driver needs its one worker, and finds it by its host name."""
    manifest = driver_and_workers("own", driver, "echo listening; nc -ll -p 80 -e hostname -i", **spec)
    workers = manifest["spec"]["replicatedJobs"][1]["template"]["spec"]
    workers["parallelism"] = workers["completions"] = 1
    for index in (0, 1):
        container = pod_of(manifest, index)["containers"][0]
        container |= WHOLE_NODE | {"env": [{"name": "WORKER", "value": "own-workers-0-0.own"}]}
    return manifest


@pytest.mark.parametrize(
    ("then", "max_restarts"), [("hangs", 0), ("crashes", 0), ("crashes", 1)], ids=lambda each: str(each)
)
def test_a_teams_own_jobset_starts_again_and_its_host_names_lead_to_the_new_pods(
    cluster, kube, launch, then, max_restarts
):
    on_loss = {"hangs": HANG, "crashes": "exit 1"}[then]
    driver = f"""
        until address=$(nc -w 1 $WORKER 80 </dev/null 2>/dev/null) && [ -n "$address" ]; do sleep 0.3; done
        echo "reached $address"
        while nc -w 2 $address 80 </dev/null >/dev/null; do [ ! -e /go ] || exit 0; sleep 0.3; done
        {on_loss}
    """
    manifest = own_jobset(driver, failurePolicy={"maxRestarts": max_restarts})
    task = launch(manifest, on_finish_action="keep").begin(until="reached")
    cluster[node_of(kube, 0)].cut_power()
    address = task.wait_for("] reached", count=2).split()[-1]
    [name] = kube.names("jobsets")
    [endpoints] = kube.get("endpointslices", f"--selector=kubernetes.io/service-name={name}")
    assert [each["addresses"] for each in endpoints["endpoints"] if "workers" in each["hostname"]] == [
        [address]
    ]
    [pod] = [pod["metadata"]["name"] for pod in live_pods(kube) if "driver" in pod["metadata"]["name"]]
    kube("exec", pod, "--", "touch", "/go")
    assert task.result()["restarts"] == 1
    assert kube.get("jobsets")[0]["spec"]["failurePolicy"].get("maxRestarts", 0) == max_restarts


@pytest.mark.parametrize("limit", [0, 1])
def test_a_reboot_does_not_use_up_the_restarts_of_a_teams_own_jobset(cluster, kube, launch, tmp_path, limit):
    run = f"echo driving; [ -e /shared/go ] || {HANG}"
    manifest = own_jobset(run, failurePolicy={"maxRestarts": limit})
    pod_of(manifest)["volumes"] = [{"name": "shared", "hostPath": {"path": str(tmp_path)}}]
    pod_of(manifest)["containers"][0]["volumeMounts"] = [{"name": "shared", "mountPath": "/shared"}]
    task = launch(manifest, on_finish_action="keep").begin(until="driving")
    node = node_of(kube, 0, "driver")
    (tmp_path / "go").touch()
    cluster[node].cut_power()
    cluster[node].power_on()
    assert task.result()["restarts"] == 1
    assert task.lines(f"The node {node}, which ran rank 0, was rebooted or removed.")
    [jobset] = kube.get("jobsets")
    assert (jobset["spec"]["failurePolicy"]["maxRestarts"], jobset["status"]["restarts"]) == (limit, 0)
