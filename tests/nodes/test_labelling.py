"""Tests GpuLabelOperator, with an image whose nvidia-smi is fake."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_provider_konduktor import GpuLabelOperator
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import FORMATS, PRODUCTS
from airflow_provider_konduktor._core.manifests.placement.gpu_names import is_named
from airflow_provider_konduktor._core.nodes.labelling import ANSWER, labels_for
from airflow_provider_konduktor._runtime.connection.session import Interrupted
from sandbox.waiting import wait_until
from tests.support.nodes import GPU, REAL

H100 = "NVIDIA H100 80GB HBM3"
LABELS = {"skypilot.co/accelerator": "h100-80gb", "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}


@pytest.mark.parametrize(
    ("line", "short", "others"),
    [
        (f"{H100}, 81559, Disabled", "h100-80gb", ["H200", "H100-PCIe"]),
        ("NVIDIA H100 NVL, 95830, Disabled", "h100", ["H100-SXM"]),
        ("NVIDIA A100-SXM4-40GB, 40960, Disabled", "a100-40gb", ["A100-80GB", "A10"]),
        ("NVIDIA A100 80GB PCIe, 81920, Disabled", "a100-80gb", ["A100-40GB"]),
        ("Tesla V100-SXM2-16GB, 16160, [N/A]", "v100", ["V100-32GB"]),
        ("Tesla T4, 15360, [N/A]", "t4", ["T4G"]),
        ("NVIDIA L40S, 46068, [N/A]", "l40s", ["L4", "L40"]),
        ("NVIDIA GH200 480GB, 97871, Disabled", "gh200", ["H200"]),
        ("NVIDIA GeForce RTX 4090, 24564, [N/A]", "rtx4090", ["RTX3090"]),
        ("NVIDIA GB10, [N/A], [N/A]", "gb10", ["GB200"]),
    ],
)
def test_the_labels_name_that_gpu_and_no_other(line, short, others):
    labels = labels_for(*ANSWER.fullmatch(line).groups()[:2], FORMATS)
    assert labels["skypilot.co/accelerator"] == short
    assert is_named(short, product := labels["nvidia.com/gpu.product"])
    assert not any(is_named(other, product) for other in others)


def test_each_known_product_gets_a_short_label_that_matches_its_product_label():
    for product in PRODUCTS:
        labels = labels_for(product.replace("-", " "), "[N/A]", FORMATS)
        assert labels["nvidia.com/gpu.product"] == product
        assert is_named(labels["skypilot.co/accelerator"], product)


@pytest.mark.parametrize(
    "line", ["No devices were found", "[Unknown Error], [N/A], [N/A]", "NVIDIA-SMI has failed"]
)
def test_an_error_from_nvidia_smi_is_not_parsed_as_a_gpu_name(line):
    assert not ANSWER.fullmatch(line)


@pytest.mark.slow
def test_it_labels_only_unlabelled_gpu_nodes_with_unprivileged_pods_and_cleans_up(nodes):
    nodes.kube("label", "namespace", nodes.kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    nodes.kube("taint", "node", REAL, f"{GPU}=present:NoSchedule")
    nodes.add("known", labels={"nebius.com/gpu-name": "L40S"}, ready=True)
    nodes.add("plain", gpus=0, ready=True)
    nodes.add("down")
    assert nodes.run(GpuLabelOperator, node_selector="pool=none").found == {}
    run = nodes.run(GpuLabelOperator)
    nodes.wait_until_probes_deleted()
    assert run.found == {"labelled": {REAL: H100}, "skipped": {"down": "it is not ready."}}
    assert f"{REAL} has {H100}, and is labelled skypilot.co/accelerator=h100-80gb," in run.log
    assert nodes.new_labels() == LABELS
    assert nodes.run(GpuLabelOperator).found == {"skipped": {"down": "it is not ready."}}


@pytest.mark.slow
def test_it_can_return_at_once_and_the_next_run_labels_with_the_clusters_own_label(nodes):
    own = {"config": {"kubernetes": {"accelerator_label": "example.com/gpu"}}}
    nodes.hold_gpus(8)
    for _ in range(2):
        assert nodes.run(GpuLabelOperator, own, wait_for_completion=False).found == {"pending": [REAL]}
    [job] = nodes.kube.get("jobs")
    assert job["spec"]["template"]["spec"]["automountServiceAccountToken"] is False
    nodes.kube.request("DELETE", "pods", "holder", gracePeriodSeconds=0)
    wait_until(
        lambda: nodes.kube.get("jobs")[0]["status"].get("succeeded"), f"{job['metadata']['name']} to end"
    )
    assert nodes.run(GpuLabelOperator, own, wait_for_completion=False).found == {"labelled": {REAL: H100}}
    assert nodes.new_labels() == {"example.com/gpu": "h100-80gb"}
    nodes.wait_until_probes_deleted()


@pytest.mark.slow
def test_a_node_probe_that_is_refused_or_whose_answer_is_lost_is_reported_at_once(nodes):
    nodes.hold_gpus(8)
    nodes.run(GpuLabelOperator, wait_for_completion=False)
    nodes.kube.request("DELETE", "pods", "holder", gracePeriodSeconds=0)
    wait_until(lambda: nodes.kube.get("jobs")[0]["status"].get("completionTime"), "the Job to end")
    nodes.kube.request("DELETE", "pods", gracePeriodSeconds=0)
    wait_until(lambda: not nodes.kube.get("pods"), "its pod to go")
    assert "its pod was deleted with its answer" in nodes.run(GpuLabelOperator).error
    nodes.kube("create", "quota", "none", "--hard=count/jobs.batch=0")
    assert "its Job was refused" in nodes.run(GpuLabelOperator).report["failed"][REAL]


@pytest.mark.slow
def test_a_node_that_cannot_be_read_fails_the_task_with_the_cause(nodes):
    assert (
        "exit code 127: /bin/sh: nvidia-smi: not found"
        in nodes.run(GpuLabelOperator, image="busybox:1.37").error
    )
    nodes.wait_until_probes_deleted()
    assert (
        "its pod cannot start: InvalidImageName" in nodes.run(GpuLabelOperator, image="NO:SUCH:image").error
    )
    nodes.wait_until_probes_deleted()
    nodes.hold_gpus(8)
    nodes.run(GpuLabelOperator, wait_for_completion=False)
    wait_until(lambda: nodes.kube.get("events", "--field-selector=reason=FailedScheduling"), "the scheduler")
    run = nodes.run(GpuLabelOperator, timeout=0.1)
    assert f"Insufficient {GPU}" in run.report["failed"][REAL]
    assert run.error.startswith(f"Not labelled: {REAL}: it did not end in ")
    assert nodes.new_labels() == {}
    nodes.wait_until_probes_deleted()


@pytest.mark.slow
def test_a_node_probe_uses_nvidias_runtime_class_and_is_deleted_on_sigterm(nodes):
    nodes.hold_gpus(8)
    nodes.kube.create(
        {
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": {"name": "nvidia"},
            "handler": "runc",
        }
    )
    operator = GpuLabelOperator(task_id="label", konduktor_conn_id=nodes.conn_id())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(operator.execute, {})
        try:
            [job] = wait_until(lambda: nodes.kube.get("jobs"), "the Job")
        finally:
            operator.on_kill()
            nodes.kube.delete("/apis/node.k8s.io/v1/runtimeclasses/nvidia")
        assert isinstance(running.exception(), Interrupted)
    assert job["spec"]["template"]["spec"]["runtimeClassName"] == "nvidia"
    assert nodes.kube.get("jobs") == []
