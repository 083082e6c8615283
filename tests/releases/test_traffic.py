"""Tests routes, canaries and drains under steady load through a real gateway."""

import threading

import pytest
import yaml

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor._core.serving import canary_traffic
from airflow_provider_konduktor._core.serving.acceptance import NotAccepted
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.load import backends, hostname_of, route_for, steady_load
from tests.support.servers import FRAGILE, Promote, Rollback, Task, manifest, service

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
WORKERS = 2


def nodes_of(site, version):
    return sorted(
        pod["spec"]["nodeName"] for pod in site.pods() if pod["metadata"]["name"] in site.pods_of(version)
    )


def drain(cluster, node):
    try:
        cluster.kube("drain", node, "--delete-emptydir-data", "--timeout=300s")
    finally:
        cluster.kube("uncordon", node)


def test_no_request_fails_through_a_canary_a_drain_a_promotion_and_rollbacks(cluster, site, kube):
    serving = {"min_replicas": 2, "probe": "/", "drain_seconds": 10, "route": route_for(kube)}
    first = site.deploy("one", serving=serving)
    assert first["endpoint"] == f"https://{hostname_of(kube)}"
    assert nodes_of(site, "one") == ["node-1", "node-2"]
    with steady_load(cluster, hostname_of(kube)) as load:
        (task := site.task("two", serving=serving, canary=10, watch_seconds=5)).run()
        assert "The canary of web gets 10% of the requests, by its weight in the HTTPRoute web." in task.log
        load.wait_for("two")
        assert 80 <= load.next(1000)["two"] <= 120
        assert site.answers(f"http://web.{kube.namespace}.svc:8000") == {"one"}

        # After the first drain all pods are on one node, so only the budgets keep the second one safe.
        drain(cluster, "node-1")
        drain(cluster, "node-2")
        wait_until(lambda: nodes_of(site, "one") == nodes_of(site, "two") == ["node-1"] * 2, "the moved pods")

        task.then(Promote, watch_seconds=2).run()
        load.wait_for_only("two")
        site.roll_back()
        load.wait_for_only("one")

        (task := site.task("three", serving=serving, canary=50)).run()
        load.wait_for("three")
        task.then(Rollback, is_teardown=True).run()
        load.wait_for_only("one")
        wait_until(lambda: len(kube.names("pods")) == 2, "the other pods to go")
    assert backends(kube) == {"web": 100}
    assert kube.names("deployments,services,poddisruptionbudgets") == ["web", "web", "web-pdb"]


def test_a_canary_gets_its_traffic_while_it_is_watched_and_loses_it_when_it_crashes(cluster, site, kube):
    serving = {"route": route_for(kube)}
    site.deploy("one", serving=serving)
    waiting = site.task("two", FRAGILE, serving, canary=20, watch_seconds=300).start()
    wait_until(lambda: backends(kube) == {"web": 80, "web-canary": 20}, "the canary's weight")
    site.shell(site.pods_of("two")[0], "touch /dev/shm/crash")
    assert waiting.exception(120).reason == "Crashed"
    assert (backends(kube), kube.names("deployments")) == ({"web": 100}, ["web"])


def test_deleting_a_canary_gives_its_share_back_and_a_run_that_changes_nothing_leaves_it(site, kube):
    serving = {"route": route_for(kube)}
    site.deploy("one", serving=serving)
    site.deploy("two", serving=serving, canary=20)
    site.deploy("one", serving=serving)
    assert backends(kube) == {"web": 80, "web-canary": 20}
    site.delete("web-canary")
    assert backends(kube) == {"web": 100}
    assert Promote(site.conn_id).failure().reason == "NoCanary"


def test_a_promoted_canary_is_deleted_only_after_the_gateway_has_confirmed_its_routes_change(
    site, kube, monkeypatch
):
    serving = {"route": route_for(kube)}
    site.deploy("one", serving=serving)
    (task := site.task("two", serving=serving, canary=20)).run()
    asked, confirmed, real = threading.Event(), threading.Event(), canary_traffic.route_problem

    def slow_gateway(route):
        asked.set()
        return real(route) if confirmed.is_set() else NotAccepted("not yet")

    monkeypatch.setattr(canary_traffic, "route_problem", slow_gateway)
    promoting = task.then(Promote).start()
    assert asked.wait(120)
    assert (backends(kube), kube.names("deployments")) == ({"web": 100}, ["web", "web-canary"])
    confirmed.set()
    promoting.result(120)
    assert kube.names("deployments") == ["web"]


def test_a_route_that_the_gateway_refuses_is_rolled_back(cluster, site, kube):
    route = route_for(kube)
    site.deploy("one", serving={"route": route})
    error = site.task("two", serving={"route": route | {"listener": "typo"}}).failure()
    assert (error.reason, error.rolled_back) == ("NotAccepted", True)
    assert "The Gateway gateway/public does not accept the HTTPRoute web" in error.summary
    with cluster.client(hostname_of(kube)) as client:
        wait_until(lambda: client.get("/").text == "one\n", "the old route")


def test_a_gateway_that_does_not_exist_is_named(site, kube, monkeypatch):
    monkeypatch.setattr(timings, "acceptance_timeout", 2)
    with pytest.raises(SpecError, match=f"names the Gateway {kube.namespace}/public, which does not exist"):
        site.deploy("one", serving={"route": route_for(kube) | {"gateway": "public"}})
    # The Role does not reach that namespace, so only the route's status can tell.
    error = site.task("one", serving={"route": route_for(kube) | {"gateway": "gateway/typo"}}).failure()
    assert "The Gateway gateway/typo has not answered for the HTTPRoute web." in error.summary
    wait_until(lambda: not kube.names("deployments,httproutes"), "the first version to go")


def test_a_manifests_own_route_gives_the_url_of_its_listener(cluster, site, kube):
    cluster.kube.account.grant("gateway", "serving")
    spec = {
        "parentRefs": [{"namespace": "gateway", "name": "public", "sectionName": "http"}],
        "hostnames": [hostname_of(kube)],
        "rules": [{"backendRefs": [{"name": "web", "port": 80}]}],
    }
    route = {"apiVersion": "gateway.networking.k8s.io/v1", "kind": "HTTPRoute", "metadata": {"name": "web"}}

    def task(version, **arguments):
        text = yaml.safe_dump_all([manifest(version), service(), route | {"spec": spec}])
        return Task(site.conn_id, text, **arguments)

    try:
        assert task("one").run()["endpoint"] == f"http://{hostname_of(kube)}"
        (canary := task("two", canary=10)).run()
    finally:
        cluster.kube("delete", "rolebindings", "--all", "--namespace=gateway")
    assert canary.wait_for_line("gets 50% of the requests")
    with cluster.client(hostname_of(kube), "http") as client:
        wait_until(lambda: {client.get("/").text for _ in range(10)} == {"one\n", "two\n"}, "both versions")
