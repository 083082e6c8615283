"""Tests recovery in a real Airflow's triggerer, on the command line, and with real PyTorch."""

import json

import pytest

from sandbox import images
from sandbox.layout import PROJECT
from tests.support.airflow_server import running_airflow
from tests.support.cli import Cli
from tests.support.several_nodes import IMAGES, several_nodes
from tests.support.training import node_of, on_whole_nodes, without_checkpoints

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(sandbox, tmp_path_factory):
    with several_nodes(tmp_path_factory.mktemp("nodes"), tags=(*IMAGES, images.PYTORCH)) as cluster:
        yield cluster


def test_a_deferred_task_and_a_sensor_of_a_detached_job_recover_with_no_retry(cluster, kube, tmp_path):
    spec = without_checkpoints()
    conf = {"run": spec["run"], "nodes": 2, "gpus": "H100:8", "small": True}
    with running_airflow(tmp_path, kube.account.kubeconfig) as airflow:
        for dag_id, task_id in (("launch_deferred", "train"), ("launch_then_sense", "sense")):
            task = airflow.start(dag_id, kube, **conf).task(task_id)
            task.wait_for_line("All 2 ranks are running.")
            node = node_of(kube, 1)
            cluster[node].cut_power()
            assert task.wait() == "success"
            assert task.record()["try_number"] == 1
            assert task.xcoms()["result"] == {"attempt": 1, "step": 0}
            assert task.wait_for_line(f"The node {node}, which ran rank 1, has stopped answering.")
            cluster.restore()


def test_launch_on_the_command_line_recovers(cluster, kube, tmp_path):
    cli = Cli(tmp_path)
    cli.connect(kube)
    cli.write("job.yaml", without_checkpoints())
    with cli.start("launch", "job.yaml") as process:
        assert process.stdout.readline() == "attempt 0 runs\n"
        node = node_of(kube, 0)
        [first] = kube.get("jobsets")
        cluster[node].cut_power()
        out, err = process.communicate()
    assert (process.returncode, out) == (0, "attempt 1 runs\n"), err
    assert f"The node {node}, which ran rank 0, has stopped answering." in err
    [listed] = json.loads(cli("status", "--output", "json").out)
    assert listed["created"] == first["metadata"]["creationTimestamp"]


def test_pytorch_on_two_nodes_loses_one_and_ends_with_the_weights_of_an_undisturbed_run(
    cluster, kube, launch, s3
):
    def training(hold_at):
        return on_whole_nodes(
            "torchrun train.py",
            image_id=images.PYTORCH,
            num_nodes=2,
            workdir=str(PROJECT / "tests/recovery/resumable"),
            envs={"OMP_NUM_THREADS": 1, "HOLD_AT": hold_at},
            job_config={"checkpoint_seconds": 1},
        )

    undisturbed = launch(training(hold_at=-1)).begin().result()
    task = launch(training(hold_at=150)).begin(until="holding")
    task.wait_for("saved a checkpoint")
    cluster[node_of(kube, 1)].cut_power()
    job = task.result()
    assert task.lines("starts at step") == ["[rank 0] starts at step 0", "[rank 0] starts at step 100"]
    assert job["restarts"] == 1
    assert job["result"]["loss"] < 0.1 * job["result"]["first_loss"]
    weights = [json.loads(s3.texts(each["output_uri"])["weights.json"]) for each in (undisturbed, job)]
    assert weights[0] == weights[1]
