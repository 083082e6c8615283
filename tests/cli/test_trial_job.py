"""Tests that `check --run` reports what a pod finds, and leaves nothing behind."""

import json

import pytest

from sandbox import images, lifecycle, registry
from sandbox.components import NO_GPU_HANDLER
from sandbox.layout import Layout
from sandbox.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def check(cli, kube):
    def check(*flags, code=0, **fields):
        cli.connect(kube, **fields)
        found = cli("check", "--run", "--output=json", *flags, code=code).json
        wait_until(lambda: not kube.names("jobsets,pods,secrets,services"), "the job's objects to go")
        return {each["name"][4:]: each for each in found if each["name"].startswith("pod-")}

    return check


def statuses(report):
    return " ".join(each["status"] for each in report.values())


def pod_config(**spec):
    return json.dumps({"kubernetes": {"pod_config": {"spec": spec}}})


@pytest.fixture
def bucket(cli, s3):
    cli.env["AIRFLOW_CONN_STORAGE"] = json.dumps(s3.connection)
    return {"bucket": s3.url, "storage_conn_id": "storage"}


def test_a_working_cluster_passes_each_stage(check, bucket, s3):
    report = check(image=images.CUDA, **bucket)
    assert list(report) == ["start", "image", "gpu", "bucket-write", "barrier", "bucket-read"]
    assert statuses(report) == "ok ok ok ok warning ok"
    assert report["gpu"]["detail"] == "Each rank sees its GPU: NVIDIA H100 80GB HBM3."
    assert report["barrier"]["detail"] == "The ranks reached each other, but both were on the node sandbox."
    assert s3.names() == ["konduktor-check"]


def test_it_needs_no_image_or_bucket_even_in_a_restricted_namespace(check, kube):
    kube("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    assert statuses(check("--gpus=none")) == "ok ok off off warning off"


def test_an_image_that_cannot_be_pulled_is_named(check):
    lifecycle.add(Layout(), "registry")
    report = check(f"--image-id={registry.PRIVATE_IMAGE}", "--gpus=none", code=1)
    assert statuses(report) == "ok failed off off off off"
    assert "the login in the pull Secret" in report["image"]["detail"]


def test_a_gpu_that_the_pod_cannot_see_is_named(check, kube):
    runtime = {"metadata": {"name": "plain"}, "handler": NO_GPU_HANDLER}
    kube.post("/apis/node.k8s.io/v1/runtimeclasses", runtime, may_exist=True)
    report = check(config=pod_config(runtimeClassName="plain"), code=1)
    assert statuses(report) == "ok ok failed off off off"
    assert "has no device" in report["gpu"]["detail"]


def test_a_bucket_that_only_airflow_can_write_is_named(check, bucket):
    report = check("--gpus=none", pod_credentials="service_account", code=1, **bucket)
    assert statuses(report) == "ok ok off failed off off"
    assert "this pod cannot write to" in report["bucket-write"]["detail"]


def test_ranks_that_cannot_reach_each_other_are_named(check):
    config = pod_config(dnsPolicy="None", dnsConfig={"nameservers": ["127.0.0.1"]})
    report = check("--gpus=none", "--timeout=20", config=config, code=1)
    assert statuses(report) == "ok ok off off failed off"
    assert report["barrier"]["remedy"].startswith("Allow TCP port 29490")


def test_pods_that_get_no_node_are_named(check):
    report = check("--gpus=none", "--timeout=3", config=pod_config(nodeSelector={"pool": "none"}), code=1)
    assert statuses(report) == "failed off off off off off"
    assert "didn't match Pod's node affinity/selector" in report["start"]["detail"]


def test_pods_that_have_nodes_and_do_not_start_fail_the_stage_after_that(check):
    endless = {"name": "endless", "image": "busybox:1.37", "command": ["sleep", "600"]}
    config = pod_config(initContainers=[endless])
    report = check("--gpus=none", "--timeout=20", config=config, code=1)
    assert statuses(report) == "ok failed off off off off"
    assert "did not start on every rank" in report["image"]["detail"]
