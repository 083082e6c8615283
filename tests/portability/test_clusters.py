"""Tests pods under what real clusters demand: Pod Security, assigned users, and their ways to give GPUs."""

import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiohttp import web

from airflow_provider_konduktor import StartupError, render
from airflow_provider_konduktor._core.manifests.conventions import variables
from airflow_provider_konduktor._core.manifests.inputs import (
    InstallationSettings,
    Platform,
    PodAccess,
    ResolvedInputs,
)
from airflow_provider_konduktor._core.manifests.parts import read_script
from airflow_provider_konduktor._core.manifests.probe import Probe, probe_job
from airflow_provider_konduktor._core.spec.layers import Defaults
from airflow_provider_konduktor._runtime.prepare.render import plan_of
from sandbox.components import NO_GPU_HANDLER
from sandbox.postgres import reserved_port
from sandbox.waiting import wait_until
from tests.support.jobs import pod_config, pod_of, task
from tests.support.local_job import rclone
from tests.support.nodes import REAL
from tests.support.proxy import status

NON_ROOT = "sandbox.invalid/busybox-nonroot:1"
GPU = {"accelerators": "H100:1", "cpus": "0.05+", "memory": "0.05+"}
RUNTIME_CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
FIRST_USER = 1000660000


@pytest.fixture
def restricted(kube):
    kube("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")


def answer_with(proxy, answers):
    """Have the proxy answer these paths with their JSON, or with 403 for None."""

    def answer(request):
        if request.path in answers:
            return status(403) if answers[request.path] is None else web.json_response(answers[request.path])
        return None

    proxy.answer = answer


def helpers_of(pod):
    return {each["name"]: each.get("securityContext") for each in pod["initContainers"]}


def test_a_job_with_every_part_runs_in_a_restricted_namespace(restricted, launcher, s3, tmp_path):
    (tmp_path / "a").write_text("data\n")
    sidecar = {
        "name": "other",
        "image": NON_ROOT,
        "command": ["sh", "-c", "trap exit TERM; sleep 999 & wait"],
    }
    job = launcher(s3)(
        "cat /data/a > $KONDUKTOR_OUTPUT_DIR/copy-$RANK; touch ~/written; id -u",
        image_id=NON_ROOT,
        num_nodes=2,
        file_mounts={"/data": str(tmp_path)},
        **pod_config(containers=[sidecar]),
    )
    job.wait()
    assert s3.texts(f"outputs/{job.name}") == {"copy-0": "data\n", "copy-1": "data\n"}


def test_a_server_runs_in_a_restricted_namespace(restricted, site):
    site.deploy("one", keys={"image_id": NON_ROOT})
    site.wait_for_answer("one")


def test_a_root_image_in_a_restricted_namespace_fails_at_once_with_the_remedy(restricted, hook, launch):
    assert "Use an image whose USER is a number other than 0, or set runAsUser" in startup_error(
        launch("true")
    )


def startup_error(job):
    with pytest.raises(StartupError) as caught:
        job.hook.wait(job.name, timeout=120)
    return str(caught.value)


def test_outside_a_restricted_namespace_root_keeps_its_capabilities(launch):
    launch("touch /tmp/a && chown 12:34 /tmp/a").wait()


def test_where_the_cluster_assigns_users_no_container_names_one(launch, kube):
    kube("annotate", "namespace", kube.namespace, f"openshift.io/sa.scc.uid-range={FIRST_USER}/10000")
    job = launch("true", num_nodes=2)
    assert helpers_of(job.pod(0)["spec"]) == {"konduktor-tools": None}
    job.wait()


def test_an_assigned_user_gets_an_entry_with_a_login_shell_for_ssh():
    plan = plan_of(task("mpirun a", num_nodes=2), None, None, None, InstallationSettings(), Defaults())
    inputs = ResolvedInputs(platform=Platform(assigns_users=True))
    pod = pod_of(plan.render(plan.identity("token", "default"), inputs).objects[-1])
    assert "/etc/passwd" in [each["mountPath"] for each in pod["containers"][0]["volumeMounts"]]


@pytest.mark.parametrize(("count", "checked"), [(1, "nvidia.com/gpu"), (0, None)])
def test_gpus_that_pod_config_requests_are_checked_too(count, checked):
    config = pod_config(containers=[{"resources": {"limits": {"nvidia.com/gpu": count}}}])
    assert dict(variables(render(task("true", **config))[-1])).get("_KONDUKTOR_GPU_RESOURCE") == checked


def test_openshift_is_recognised_by_its_api_if_airflow_may_not_read_the_namespace(proxied_hook, proxy, kube):
    answer_with(proxy, {f"/api/v1/namespaces/{kube.namespace}": None, "/apis/security.openshift.io": {}})
    proxied_hook.launch(task("true", num_nodes=2))
    assert helpers_of(pod_of(kube.get("jobsets")[0])) == {"konduktor-tools": None}


@pytest.mark.parametrize(
    ("spec", "user"),
    [
        ({}, 65534),
        ({"securityContext": {"runAsUser": 0}}, 65534),
        ({"securityContext": {"runAsUser": FIRST_USER}}, FIRST_USER),
        ({"containers": [{"securityContext": {"runAsUser": FIRST_USER}}]}, FIRST_USER),
        ({"initContainers": [{"name": "konduktor-tools", "securityContext": {"runAsUser": None}}]}, None),
        ({"initContainers": [{"name": "konduktor-tools", "securityContext": None}]}, None),
    ],
)
def test_a_helper_runs_as_the_tasks_user_and_null_removes_its_own(spec, user):
    pod = pod_of(render(task("true", num_nodes=2, **pod_config(**spec)))[-1])
    assert (helpers_of(pod)["konduktor-tools"] or {}).get("runAsUser") == user


def test_a_job_that_sees_no_gpu_fails_before_setup(launch, kube):
    kube.post(RUNTIME_CLASSES, {"metadata": {"name": "plain"}, "handler": NO_GPU_HANDLER}, may_exist=True)
    failure = launch("echo ran", setup="echo set up", **GPU, **pod_config(runtimeClassName="plain")).failure()
    assert "while checking its GPUs" in failure.summary
    [line] = failure.last_lines
    assert line.startswith("konduktor: this pod requested GPUs, and has no device /dev/nvidia")


def with_driver(kube, script):
    """Return the keys of a task whose pod has a driver where GKE mounts it."""
    kube(
        "create", "configmap", "driver", f"--from-literal=smi=#!/bin/sh\n{script}", "--from-literal=library="
    )
    items = [
        {"key": "smi", "path": "bin/nvidia-smi", "mode": 0o755},
        {"key": "library", "path": "lib64/libcuda.so"},
    ]
    mount = {"volumeMounts": [{"name": "driver", "mountPath": "/usr/local/nvidia"}]}
    volume = {"name": "driver", "configMap": {"name": "driver", "items": items}}
    return GPU | pod_config(containers=[mount], volumes=[volume])


def test_a_plain_image_finds_the_driver_where_gke_mounts_it(launch, kube):
    keys = with_driver(kube, "echo GPU 0: NVIDIA H100")
    job = launch("nvidia-smi; echo $LD_LIBRARY_PATH", envs={"LD_LIBRARY_PATH": "/own"}, **keys)
    job.wait()
    assert job.log(0) == ["GPU 0: NVIDIA H100", "/own:/usr/local/nvidia/lib64"]


def test_a_node_probe_finds_the_driver_where_gke_mounts_it(kube):
    pod = with_driver(kube, "echo GPU 0: NVIDIA H100")["config"]["kubernetes"]["pod_config"]["spec"]
    [node] = (each for each in kube.get("nodes") if each["metadata"]["name"] == REAL)
    mounts = {"container": pod["containers"][0], "pod": {"volumes": pod["volumes"]}}
    kube.create(
        probe_job(Probe(node, "test", "busybox:1.37", "nvidia-smi", **mounts), kube.namespace, (), 600)
    )
    ended = wait_until(
        lambda: [each for each in kube.get("pods") if each["status"]["phase"] in ("Succeeded", "Failed")],
        "the probe to end",
    )
    assert kube.log(ended[0]["metadata"]["name"]) == "GPU 0: NVIDIA H100\n"


def test_a_job_whose_driver_does_not_answer_fails_with_its_message(launch, kube):
    failure = launch("echo ran", **with_driver(kube, "echo Failed to initialize NVML; exit 255")).failure()
    assert failure.last_lines == [
        "konduktor: this pod requested GPUs, and nvidia-smi says: Failed to initialize NVML"
    ]


@pytest.mark.parametrize("may_ask", [True, False])
def test_only_a_gpu_job_gets_the_nvidia_runtime_as_on_k3s(proxied_hook, proxy, kube, may_ask):
    runtime, version = ({"handler": "nvidia"}, "v1.34.1") if may_ask else (None, "v1.34.1+k3s1")
    answer_with(proxy, {f"{RUNTIME_CLASSES}/nvidia": runtime, "/version": {"gitVersion": version}})
    cases = {"gpu": GPU, "cpu": {}, "removed": GPU | pod_config(runtimeClassName=None)}
    for name, keys in cases.items():
        proxied_hook.launch(task("true", name=name, **keys))
    found = {
        each["metadata"]["name"][:-11]: pod_of(each).get("runtimeClassName") for each in kube.get("jobsets")
    }
    assert found == {"gpu": "nvidia", "cpu": None, "removed": None}


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        ({}, "void"),
        (GPU, None),
        ({"envs": {"NVIDIA_VISIBLE_DEVICES": "all"}}, "all"),
        (pod_config(containers=[{"resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}]), None),
    ],
)
def test_a_pod_that_requests_no_gpu_is_not_given_the_nodes(keys, value):
    env = pod_of(render(task("true", **keys))[-1])["containers"][0]["env"]
    assert {each["name"]: each.get("value") for each in env}.get("NVIDIA_VISIBLE_DEVICES") == value


def test_one_host_of_tpu7x_has_its_topology():
    selector = pod_of(render(task("true", accelerators="tpu7x:4"))[-1])["nodeSelector"]
    assert list(selector.values()) == ["tpu7x", "2x2x1"]


@pytest.mark.parametrize(
    ("endpoint", "provider"), [("https://storage.googleapis.com", "GCS"), ("https://minio.test", "Other")]
)
def test_rclone_signs_as_the_s3_endpoints_provider_expects(endpoint, provider):
    spec = task("true", config={"jobs": {"bucket": "s3://b"}})
    plan = plan_of(spec, None, None, None, InstallationSettings(), Defaults())
    inputs = ResolvedInputs(access=PodAccess("s3", endpoint=endpoint))
    jobset = plan.render(plan.identity("token", "default"), inputs).objects[-1]
    assert dict(variables(jobset))["RCLONE_CONFIG_S3_PROVIDER"] == provider


@pytest.mark.slow
@pytest.mark.parametrize(("code", "is_waited_for"), [(None, True), (503, True), (403, False)])
def test_a_pod_waits_for_gkes_metadata_server_unless_that_refuses_it(tmp_path, code, is_waited_for):
    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(code)

    with HTTPServer(("127.0.0.1", 0), Metadata) as server, reserved_port() as closed:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port if code else closed}"
        env = {"GCE_METADATA_HOST": address, "HOME": str(tmp_path)}
        flags = "--retries=1", "--low-level-retries=1", f"--gcs-endpoint=http://127.0.0.1:{closed}/"
        done = subprocess.run(
            [rclone(), *flags, "lsf", ":gcs,env_auth:b"], env=env, capture_output=True, text=True
        )
        server.shutdown()
    message = [line for line in done.stderr.splitlines() if "Failed to" in line][-1]
    assert (f"Received {code}" if code else address) in message
    script = f'{read_script("outage.sh")}\nis_outage "$1"'
    assert (subprocess.run(["sh", "-c", script, "sh", message]).returncode == 0) == is_waited_for, message
