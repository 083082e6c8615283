"""Tests the cases in which a job must not start again yet, or at all."""

import json
import time

import pytest

from airflow_provider_konduktor import QueueTimeout
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Pods
from tests.support.training import CRASH, live_pods, node_of, training, without_checkpoints

pytestmark = pytest.mark.slow
SAVED = "saved a checkpoint"


def test_with_no_spare_node_the_job_frees_its_gpus_and_goes_on_when_the_node_is_back(cluster, kube, launch):
    kube("cordon", "node-3")
    task = launch(training(job_config={"max_disruptions": 1})).begin(until=SAVED)
    node = node_of(kube, 1)
    cluster[node].cut_power()
    task.wait_for("so the job frees its other nodes and waits")
    wait_until(lambda: not live_pods(kube), "the job to free the other node")

    def tries():
        return {
            pod["metadata"]["labels"].get("airflow-provider-konduktor/replacements")
            for pod in live_pods(kube)
        }

    wait_until(lambda: "3" in tries(), "the job to ask the scheduler twice more")
    cluster.bring_back(node)
    job = task.result()
    assert job["result"] == {"attempt": 1, "step": 1}
    assert job["restarts"] == 1


def test_a_job_that_is_suspended_while_it_waits_for_a_node_stays_suspended(
    cluster, kube, launch, hook, monkeypatch
):
    for name in ("first_room_pause", "longest_room_pause"):
        monkeypatch.setattr(timings, name, 15)
    kube("cordon", "node-3")
    task = launch(training()).begin(until=SAVED)
    cluster[node_of(kube, 1)].cut_power()
    task.wait_for("so the job frees its other nodes and waits")
    [jobset] = kube.get("jobsets")
    name, annotations = jobset["metadata"]["name"], jobset["metadata"]["annotations"]
    hook.suspend(name)
    kube("uncordon", "node-3")
    next_try = json.loads(annotations["airflow-provider-konduktor/replacement"])["not_before"]
    wait_until(lambda: time.time() > next_try, "the time of the next try")
    task.wait_for("It is suspended.")
    assert not live_pods(kube)
    hook.resume(name)
    assert task.result()["restarts"] == 1


def test_a_job_keeps_its_nodes_while_an_autoscaler_adds_one(cluster, kube, launch, monkeypatch):
    monkeypatch.setattr(timings, "scale_up_reaction", 8)
    kube("cordon", "node-3")
    task = launch(training(), on_finish_action="keep").begin(until=SAVED)
    cluster[node_of(kube, 1)].cut_power()
    task.wait_for("has no node")
    [pod] = [each for each in live_pods(kube) if "nodeName" not in each["spec"]]
    subject = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
    event = {
        "metadata": {"name": "scale-up"},
        "involvedObject": subject,
        "reason": "TriggeredScaleUp",
        "type": "Normal",
    }
    kube.request("POST", "events", body=event)
    due = parse_time(pod["metadata"]["creationTimestamp"]) + 2 * timings.scale_up_reaction
    wait_until(lambda: time.time() > due, "the time at which it would have freed its nodes")
    kube("uncordon", "node-3")
    task.result()
    assert pod["metadata"]["name"] in kube.names("pods")


def test_queue_timeout_ends_the_wait_for_a_spare_node(cluster, kube, launch):
    kube("cordon", "node-3")
    task = launch(training(), queue_timeout=25).begin(until=SAVED)
    cluster[node_of(kube, 1)].cut_power()
    with pytest.raises(QueueTimeout, match="There is no spare node"):
        task.result()
    wait_until(lambda: not kube.names("jobsets,secrets,services"), "the job's objects to go")


def test_a_node_that_is_silent_until_the_ranks_notice_restarts_nothing(cluster, kube, launch, monkeypatch):
    task = launch(training(then=HOLD.replace("/konduktor/output", "/tmp"))).begin(until=SAVED)
    pods, node = Pods(kube), node_of(kube, 1)
    names = [pods.pod_name(rank) for rank in (0, 1)]

    def has_noticed():
        return pods.shell(0, "ls /konduktor/state/peer_silent")

    cluster[node].partition()
    wait_until(has_noticed, "rank 0 to miss rank 1")
    cluster[node].reconnect()
    wait_until(lambda: not has_noticed(), "rank 0 to hear rank 1 again")
    for rank in (1, 0):
        pods.shell(rank, "touch /tmp/go")
    assert task.result()["restarts"] == 0
    assert {
        event["involvedObject"]["name"] for event in kube.get("events", "--field-selector=reason=Scheduled")
    } == {*names}


@pytest.mark.parametrize("may_list_nodes", [True, False])
def test_a_job_is_left_alone_while_most_nodes_are_silent(cluster, kube, account, launch, may_list_nodes):
    if may_list_nodes:
        account.grant(kube.namespace, "cluster-placement")
    task = launch(without_checkpoints(HOLD.replace("/konduktor/output", "/tmp"))).begin(
        until="attempt 0 runs"
    )
    for worker in cluster.workers.values():
        worker.partition()
    counts = "3 of 4" if may_list_nodes else "2 of 2"
    task.wait_for(f"{counts} nodes went silent together, so the fault may be in the control plane")
    cluster.restore()
    for rank in (1, 0):
        wait_until(
            lambda rank=rank: Pods(kube).shell(rank, "touch /tmp/go && echo done"), "the kubelet to answer"
        )
    assert task.result()["restarts"] == 0


def test_a_job_moves_in_the_end_if_most_nodes_stay_silent(cluster, kube, launch, monkeypatch):
    monkeypatch.setattr(timings, "widespread_silence_timeout", 20)
    task = launch(without_checkpoints()).begin(until="attempt 0 runs")
    nodes = [node_of(kube, rank) for rank in (0, 1)]
    for node in nodes:
        cluster[node].cut_power()
    task.wait_for("nodes went silent together")
    task.wait_for("has stopped answering. All ranks start again")
    cluster.bring_back(nodes[0])
    assert task.result()["restarts"] == 1


def with_a_volume(tmp_path, read_only=False, **keys):
    volume = {"name": "shared", "hostPath": {"path": str(tmp_path)}}
    mount = {"name": "shared", "mountPath": "/shared", "readOnly": read_only}
    writing = "while :; do echo $RESTART_ATTEMPT >> /shared/writes || true; sleep 0.2; done"
    spec = without_checkpoints(writing, volumes_of_pod=[volume], mounts=[mount], **keys)
    return spec | {"run": "echo $RESTART_ATTEMPT >> /shared/writes || true\n" + spec["run"]}


def test_a_job_that_writes_to_a_volume_starts_again_only_after_the_cut_off_pod_has_ended(
    cluster, kube, launch, tmp_path
):
    task = launch(with_a_volume(tmp_path)).begin(until="attempt 0 runs")
    node = node_of(kube, 1)
    cluster[node].partition()
    line = task.wait_for("it may still be writing to the volume at /shared")
    assert f"`kubectl delete node {node}`" in line
    wait_until(lambda: [pod["spec"]["nodeName"] for pod in kube.get("pods")] == [node], "the other pod to go")
    cluster[node].reconnect()
    assert task.result()["restarts"] == 1
    writes = (tmp_path / "writes").read_text().split()
    assert writes == sorted(writes)
    assert set(writes) == {"0", "1"}


@pytest.mark.parametrize("keys", [{"read_only": True}, {"job_config": {"wait_for_lost_pods": False}}])
def test_a_job_does_not_wait_for_the_pod_if_its_volume_is_read_only_or_it_says_so(
    cluster, kube, launch, tmp_path, keys
):
    task = launch(with_a_volume(tmp_path, **keys)).begin(until="attempt 0 runs")
    cluster[node_of(kube, 1)].partition()
    assert task.result()["restarts"] == 1


def test_a_job_whose_jobset_owns_its_claim_keeps_that_jobset_and_the_claim(cluster, kube, launch, tmp_path):
    source = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteMany"],
        "hostPath": {"path": str(tmp_path)},
    }
    kube.post("/api/v1/persistentvolumes", {"metadata": {"name": kube.namespace}, "spec": source})
    run = f'echo "run $(ls /data | wc -l)"; [ ! -e /data/again ] || exit 0; {CRASH}'
    spec = without_checkpoints(volumes={"/data": {"size": 1}}) | {"run": run}
    kube("cordon", "node-3")
    task = launch(spec, on_finish_action="keep").begin(until="run 0")
    before = [each["metadata"]["uid"] for each in kube.get("jobsets,persistentvolumeclaims")]
    node = node_of(kube, 1)
    cluster[node].cut_power()
    task.wait_for("a new JobSet would lose the job's volume")
    (tmp_path / "again").touch()
    cluster[node].remove()
    task.wait_for("There is no spare node")
    kube("uncordon", "node-3")
    assert task.result()["state"] == "Completed"
    assert [each["metadata"]["uid"] for each in kube.get("jobsets,persistentvolumeclaims")] == before
