"""Tests scaling with the real metrics-server, KEDA and AIBrix."""

from datetime import UTC, datetime, timedelta

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_konduktor import render
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.load import hostname_of, route_for, steady_load
from tests.support.servers import BETTER, CRASH, SERVE
from tests.support.serving_cluster import request_rate
from tests.test_task_files import SERVER, SERVER_ADDITIONS

# The first run builds the controllers.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
# Each request costs CPU time, as a model's does.
BUSY_SERVER = """
import hashlib, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", 30_000)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"done")
    def log_message(self, *arguments):
        pass
http.server.ThreadingHTTPServer(("", 8000), Handler).serve_forever()
"""


def wait_for_replicas(site, count):
    def has_count():
        return site.deployment()["spec"]["replicas"] == count == len(site.pods())

    wait_until(has_count, f"{count} replicas", 300, every=0.5)


def hours(start, end):
    """Return a schedule whose times are that many hours from now."""
    times = (datetime.now(UTC) + timedelta(hours=each) for each in (start, end))
    return {key: f"{at.minute} {at.hour} * * *" for key, at in zip(("start", "end"), times, strict=True)}


def test_the_hpa_adds_pods_under_load_and_removes_them_afterwards(cluster, site, kube):
    cluster.add("metrics")
    serving = {"min_replicas": 1, "max_replicas": 3, "drain_seconds": 10, "route": route_for(kube)}
    keys = {"image_id": "python:3.12-slim", "cpus": "50m+", "envs": {"CODE": BUSY_SERVER}}
    assert site.deploy("one", 'python -c "$CODE"', serving, keys)["replicas"] == 1
    with steady_load(cluster, hostname_of(kube), pause=0.05, clients=1):
        wait_for_replicas(site, 3)
    wait_for_replicas(site, 1)
    events = [each["message"] for each in kube.get("events") if each["reason"] == "SuccessfulRescale"]
    assert any("cpu resource utilization (percentage of request) above target" in each for each in events)


def test_the_real_crds_accept_the_routes_and_scaled_objects_in_the_docs(cluster, kube):
    cluster.add("keda")
    items = [each for addition in SERVER_ADDITIONS for each in render(SERVER, overrides=addition)]
    assert {"HTTPRoute", "ScaledObject"} <= {each["kind"] for each in items}
    assert all(map(kube.accepts, items))


def test_a_request_gets_503_at_zero_and_starts_a_pod(cluster, site, kube):
    cluster.add("keda")
    rate = {"prometheus": cluster.prometheus_url, "query": request_rate(kube.namespace, "web"), "target": 2}
    serving = {"min_replicas": 0, "max_replicas": 2, "idle_seconds": 10, "request_rate": rate}
    site.deploy("one", serving=serving | {"route": route_for(kube), "drain_seconds": 5})
    wait_for_replicas(site, 0)
    wait_until(lambda: not kube.names("pods"), "the pod to go")
    with cluster.client(hostname_of(kube)) as client:
        assert client.get("/").status_code == 503
    wait_until(lambda: site.pods_of("one"), "the one request to start a pod")
    with steady_load(cluster, hostname_of(kube), pause=0.05, clients=1):
        wait_for_replicas(site, 2)
    wait_for_replicas(site, 0)


def test_a_schedule_sets_the_count_and_a_rollout_at_zero_still_tries_a_pod(cluster, site, kube):
    cluster.add("keda")
    night = {
        "min_replicas": 0,
        "max_replicas": 2,
        "idle_seconds": 1,
        "schedule": hours(2, 4) | {"min_replicas": 2},
    }
    site.deploy("one", serving=night, metadata={"accuracy": 0.9})
    wait_for_replicas(site, 0)
    with pytest.raises(AirflowSkipException):
        site.deploy("worse", serving=night, metadata={"accuracy": 0.5}, **BETTER)
    assert site.task("bad", CRASH, night).failure().reason == "CrashLoopBackOff"
    wait_for_replicas(site, 0)

    # The watch outlasts KEDA's polling interval, so KEDA would stop the pod if it were let.
    (task := site.task("two", serving=night, watch_seconds=15)).run()
    assert task.wait_for_line("1 of 1 new pods are ready.")
    wait_for_replicas(site, 0)
    (task := site.task("two", serving=night)).run()
    assert "web already matches the spec, so nothing changes." in task.log

    site.deploy("two", serving=night | {"schedule": night["schedule"] | hours(-2, 2)})
    wait_for_replicas(site, 2)
    site.roll_back()
    wait_for_replicas(site, 0)
    assert site.deploy("fixed")["replicas"] == 1
    wait_until(lambda: not kube.names("scaledobjects,horizontalpodautoscalers"), "KEDA's objects to go")


def test_a_schedule_that_keda_refuses_fails_the_version_and_keeps_the_hpa(cluster, site, kube, monkeypatch):
    cluster.add("keda")
    monkeypatch.setattr(timings, "acceptance_timeout", 15)
    site.deploy("one", serving={"min_replicas": 1, "max_replicas": 2}, keys={"cpus": "100m+"})
    wrong = {"min_replicas": 0, "schedule": {"start": "0 25 * * *", "end": "0 9 * * *"}}
    error = site.task("two", serving=wrong).failure()
    assert (error.reason, error.rolled_back) == ("NotAccepted", True)
    assert "KEDA does not accept the ScaledObject web-keda" in error.summary
    assert kube.names("scaledobjects,horizontalpodautoscalers") == ["web-hpa"]


def test_aibrix_scales_vllm_on_its_cache_usage(cluster, site, kube):
    # The pods only export vLLM's metric, so that the test can set it.
    page = '# TYPE vllm:kv_cache_usage_perc gauge\nvllm:kv_cache_usage_perc{engine="0",model_name="web"} 0.9'
    pages = f"mkdir -p /tmp/www; touch /tmp/www/health; echo '{page}' > /tmp/www/metrics"
    run = f"true || vllm serve model; {pages}; {SERVE}"
    cooldown = {"annotations": {"autoscaling.aibrix.ai/scale-down-cooldown-window": "0s"}}
    keys = {"cpus": "100m+", "config": {"kubernetes": {"custom_metadata": cooldown}}}
    scaled = {"min_replicas": 1, "max_replicas": 2}
    (without := site.task("one", run, scaled, keys)).run()
    assert without.wait_for_line("No PodAutoscaler of AIBrix was found")
    assert kube.names("horizontalpodautoscalers") == ["web-hpa"]
    [first] = site.pod_names()

    cluster.add("aibrix")
    site.deploy("one", run, scaled, keys)
    assert (kube.names("horizontalpodautoscalers"), kube.names("podautoscalers")) == ([], ["web-pa"])
    wait_until(lambda: len(site.pods_of("one")) == 2, "a second pod", 300)
    assert first in site.pod_names()
    for pod in site.pod_names():
        site.shell(pod, "sed -i s/0.9$/0/ /tmp/www/metrics")
    wait_for_replicas(site, 1)
    site.deploy("one", run, keys=keys)
    assert kube.names("podautoscalers") == []
