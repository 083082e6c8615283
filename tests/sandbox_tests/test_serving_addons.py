"""Tests that the sandbox's gateway, autoscalers and vLLM work, with plain manifests and no provider."""

import pytest

from sandbox import images, models
from sandbox.waiting import wait_until
from tests.support.serving_cluster import VLLM_FLAGS, request_rate, serving_cluster

# The first run builds the add-ons.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
BUSYBOX = "busybox:1.37"
SERVE = "mkdir -p /www; echo hello > /www/index.html; httpd -f -p 8000 -h /www"
TARGET = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "server"}


@pytest.fixture(scope="module")
def cluster(sandbox, tmp_path_factory):
    with serving_cluster(tmp_path_factory.mktemp("serving"), (BUSYBOX, images.VLLM)) as cluster:
        yield cluster


@pytest.fixture
def kube(cluster):
    with cluster.kube.fresh_namespace() as kube:
        yield kube


def create(kube, api, kind, spec, **metadata):
    kube.create({"apiVersion": api, "kind": kind, "metadata": {"name": "server", **metadata}, "spec": spec})


def deploy(kube, run=SERVE, count=1, volumes=(), **container):
    labels = {"app": "server"}
    container = {"name": "server", "image": BUSYBOX, "command": ["sh", "-c", run]} | container
    pod = {"terminationGracePeriodSeconds": 1, "containers": [container], "volumes": volumes}
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": count, "selector": {"matchLabels": labels}, "template": template}
    create(kube, "apps/v1", "Deployment", spec)
    create(kube, "v1", "Service", {"selector": labels, "ports": [{"port": 8000}]})


def expose(cluster, kube):
    """Route a hostname to the server, and return that name."""
    cluster.add("gateway")
    hostname = f"{kube.namespace}.models.test"
    spec = {
        "parentRefs": [{"namespace": "gateway", "name": "public"}],
        "hostnames": [hostname],
        "rules": [{"backendRefs": [{"name": "server", "port": 8000}]}],
    }
    create(kube, "gateway.networking.k8s.io/v1", "HTTPRoute", spec)
    return hostname


def wait_for_replicas(kube, count):
    wait_until(lambda: kube.get("deployments")[0]["spec"]["replicas"] == count, f"{count} replicas", 240)


def in_every_pod(kube, script):
    kube("rollout", "status", "deployment/server")
    for pod in kube.names("pods"):
        kube("exec", pod, "--", "sh", "-c", script)


def test_the_host_and_pods_reach_a_route(cluster, kube):
    deploy(kube)
    hostname = expose(cluster, kube)
    with cluster.client(hostname) as client:
        wait_until(lambda: client.get("/").text == "hello\n", "the route")
    assert kube("exec", "deployment/server", "--", "wget", "-qO-", f"http://{hostname}") == "hello\n"


def test_an_hpa_follows_the_cpu_load(cluster, kube):
    cluster.add("metrics")
    # Only the pod that the test tells to is busy.
    busy = "while :; do [ -e /tmp/busy ] || sleep 1; done"
    deploy(kube, busy, resources={"requests": {"cpu": "100m"}, "limits": {"cpu": "200m"}})
    cpu = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 50}}
    spec = {"scaleTargetRef": TARGET, "maxReplicas": 2, "metrics": [{"type": "Resource", "resource": cpu}]}
    create(kube, "autoscaling/v2", "HorizontalPodAutoscaler", spec)
    in_every_pod(kube, "touch /tmp/busy")
    wait_for_replicas(kube, 2)
    in_every_pod(kube, "rm -f /tmp/busy")
    wait_for_replicas(kube, 1)


def keda_scales(cluster, kube, threshold):
    cluster.add("keda")
    query = request_rate(kube.namespace, "server")
    trigger = {"serverAddress": cluster.prometheus_url, "query": query, "threshold": threshold}
    spec = {
        "scaleTargetRef": TARGET,
        "maxReplicaCount": 2,
        "pollingInterval": 1,
        "cooldownPeriod": 5,
        "triggers": [{"type": "prometheus", "metadata": trigger}],
    }
    create(kube, "keda.sh/v1alpha1", "ScaledObject", spec)


def test_one_request_makes_keda_wake_a_server(cluster, kube):
    deploy(kube, count=0)
    hostname = expose(cluster, kube)
    keda_scales(cluster, kube, threshold="100")
    with cluster.client(hostname) as client:
        wait_until(lambda: client.get("/").status_code == 503, "the route")
    wait_for_replicas(kube, 1)
    wait_for_replicas(kube, 0)


def test_keda_adds_pods_for_more_requests(cluster, kube):
    deploy(kube)
    hostname = expose(cluster, kube)
    keda_scales(cluster, kube, threshold="0.2")
    with cluster.client(hostname) as client:
        wait_until(lambda: client.get("/") and len(kube.names("pods")) == 2, "a second pod")


def test_aibrix_follows_the_kv_cache(cluster, kube):
    cluster.add("aibrix")
    metric = "vllm:kv_cache_usage_perc"
    page = f'# TYPE {metric} gauge\n{metric}{{engine="0",model_name="chat"}} 0.9'
    deploy(kube, f"mkdir /www; echo '{page}' > /www/metrics; {SERVE}")
    kube("rollout", "status", "deployment/server")
    source = {
        "metricSourceType": "pod",
        "protocolType": "http",
        "port": "8000",
        "path": "metrics",
        "targetMetric": "kv_cache_usage_perc",
        "targetValue": "0.5",
    }
    spec = {
        "scaleTargetRef": TARGET,
        "minReplicas": 1,
        "maxReplicas": 2,
        "scalingStrategy": "APA",
        "metricsSources": [source],
    }
    annotations = {"autoscaling.aibrix.ai/scale-down-cooldown-window": "0s"}
    create(kube, "autoscaling.aibrix.ai/v1alpha1", "PodAutoscaler", spec, annotations=annotations)
    wait_for_replicas(kube, 2)
    in_every_pod(kube, "sed -i s/0.9$/0/ /www/metrics")
    wait_for_replicas(kube, 1)


def test_vllm_completes_a_prompt(cluster, kube):
    deploy(
        kube,
        f"exec vllm serve /model --served-model-name chat --port 8000 {VLLM_FLAGS}",
        volumes=[
            {"name": "model", "hostPath": {"path": str(models.chat())}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
        image=images.VLLM,
        volumeMounts=[
            {"name": "model", "mountPath": "/model", "readOnly": True},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    )
    prompt = {"model": "chat", "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    with cluster.client(expose(cluster, kube)) as client:
        wait_until(lambda: client.get("/health").is_success, "vLLM", seconds=400)
        assert "Paris" in client.post("/v1/completions", json=prompt).json()["choices"][0]["text"]
