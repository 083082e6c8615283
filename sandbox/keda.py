"""Run KEDA, and a Prometheus that scrapes the gateway for it."""

import json
from pathlib import Path

from sandbox import conda, controllers, gateway, metrics_apis
from sandbox.isolation import NODE_ADDRESS
from sandbox.layout import Layout
from sandbox.machine import Machine

KEDA = "github.com/kedacore/keda/v2@v2.20.2"
ADAPTER_PORT = 4444
OPERATOR_ADDRESS = "127.0.0.1:9666"
HEALTH_ADDRESS = "127.0.0.1:8445"
PROMETHEUS_PORT = 9090
# KEDA and pods reach Prometheus at this URL.
PROMETHEUS_URL = f"http://{NODE_ADDRESS}:{PROMETHEUS_PORT}"


def keda() -> Path:
    """Return a folder with KEDA's `operator`, its `adapter` and its `crds`."""
    return controllers.from_module("keda", KEDA, "cmd/operator", "cmd/adapter", crds="config/crd/bases")


def prometheus() -> Path:
    return conda.programs("prometheus", "prometheus==2.34.0") / "bin" / "prometheus"


def install() -> None:
    prometheus()
    keda()


def start(node: Machine) -> None:
    run = node.layout.run
    node.start(_prometheus_command(node.layout), name="prometheus")
    node.create_crds(keda() / "crds")
    node.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "keda"}})
    # KEDA would read its own namespace from a pod's service account.
    env = ("env", "WATCH_NAMESPACE=", "KEDA_CLUSTER_OBJECT_NAMESPACE=keda")
    operator = [
        str(keda() / "operator"),
        f"--cert-dir={run}",
        f"--metrics-service-bind-address={OPERATOR_ADDRESS}",
        f"--health-probe-bind-address={HEALTH_ADDRESS}",
        "--enable-prometheus-metrics=false",
    ]
    node.start([*env, *operator], name="keda-operator")
    node.wait_for_url("KEDA's operator", f"http://{HEALTH_ADDRESS}/readyz")
    adapter = [
        str(keda() / "adapter"),
        *metrics_apis.serving_flags(node.layout, ADAPTER_PORT),
        f"--cert-dir={run}",
        f"--metrics-service-address={OPERATOR_ADDRESS}",
        f"--lister-kubeconfig={run}/kubeconfig",
        "--port=9667",
    ]
    node.start([*env, *adapter], name="keda-adapter")
    metrics_apis.register(node, "external.metrics.k8s.io", ADAPTER_PORT)
    node.wait_for_url("Prometheus", f"{PROMETHEUS_URL}/-/ready")


def _prometheus_command(layout: Layout) -> list[str]:
    job = {"job_name": "traefik", "static_configs": [{"targets": [gateway.METRICS_ADDRESS]}]}
    config = layout.run / "prometheus.json"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    return [
        str(prometheus()),
        f"--config.file={config}",
        f"--storage.tsdb.path={layout.run}/prometheus",
        f"--web.listen-address=:{PROMETHEUS_PORT}",
    ]
