"""Gives the tests of this folder two real clusters, and an Airflow that reaches both."""

from types import SimpleNamespace

import pytest

from airflow_provider_konduktor import KonduktorHook
from sandbox.waiting import wait_until
from tests.entries.ways import WAYS
from tests.support.cli import Cli
from tests.support.two_clusters import running_two_clusters


@pytest.fixture(scope="session")
def two_clusters(sandbox, tmp_path_factory):
    with running_two_clusters(tmp_path_factory.mktemp("clusters")) as running:
        yield running


@pytest.fixture
def world(two_clusters, monkeypatch, tmp_path):
    """Yield a namespace of the same name in both clusters, as `home` and `west`, and what reaches them."""
    shared = two_clusters
    for name, value in shared.variables.items():
        monkeypatch.setenv(name, value)
    cli = Cli(tmp_path)
    cli.env |= shared.variables
    with shared.home.kube.fresh_namespace() as home, shared.west.fresh_namespace(name=home.namespace) as west:
        proxies = {"home_proxy": shared.airflow.proxy, "west_proxy": shared.west_proxy}
        flags = ("--conn-id", "proxied", "--namespace", home.namespace)
        yield SimpleNamespace(
            home=home,
            west=west,
            s3=shared.s3,
            airflow=shared.airflow,
            cli=cli,
            flags=flags,
            hook=KonduktorHook("proxied"),
            **proxies,
        )
        for proxy in proxies.values():
            proxy.reset()
        for kube in (home, west):
            kube.request("DELETE", "jobsets")
        home.patch("node", "node-1", {"spec": {"taints": None}})
        shared.home.restore()
    wait_until(lambda: not home.names("pods") + west.names("pods"), "the pods to give back their GPUs")


@pytest.fixture(params=WAYS)
def launch(request, world):
    """Return a function that starts a task file on a worker, deferred, or from the command line."""
    return lambda spec: WAYS[request.param](world, spec)
