"""Gives the tests of this folder two real clusters, each behind a proxy, and an Airflow that reaches both.

The connection `proxied` is the task's own. Its cluster has Kueue, the bucket, a spot node of H100s named
node-1, and an on-demand node of A100s named node-2. The cluster of `west` has one node of H100s.
"""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from airflow_provider_konduktor import KonduktorHook
from sandbox import lifecycle
from sandbox.waiting import wait_until
from tests.entries.ways import WAYS
from tests.support.airflow_server import running_airflow
from tests.support.buckets import S3Prefix
from tests.support.cli import Cli
from tests.support.proxy import running_proxy
from tests.support.several_nodes import several_nodes
from tests.support.two_clusters import A100, GPU_LABEL, H100, west_of

CAPACITY_TYPE = "karpenter.sh/capacity-type"


@pytest.fixture(scope="session")
def two_clusters(sandbox, tmp_path_factory):
    with ExitStack() as stack:
        home = stack.enter_context(several_nodes(tmp_path_factory.mktemp("home"), count=2))
        lifecycle.add(home.layout, "kueue")
        home.kube("label", "node", "node-1", f"{GPU_LABEL}={H100}", f"{CAPACITY_TYPE}=spot")
        home.kube("label", "node", "node-2", f"{GPU_LABEL}={A100}", f"{CAPACITY_TYPE}=on-demand")
        west = stack.enter_context(west_of(home, tmp_path_factory.mktemp("west")))
        for kube in (home.kube, west):
            kube.account.grant("default", "cluster-usage")
        west_proxy = stack.enter_context(running_proxy(west.account.kubeconfig))
        s3 = S3Prefix(home.buckets)
        variables = {
            "AIRFLOW_CONN_WEST": json.dumps(
                {"conn_type": "konduktor", "extra": {"kube_config_secret": west_proxy.config}}
            ),
            "AIRFLOW_CONN_SHARED_S3": json.dumps(s3.connection),
        }
        fields = {"bucket": s3.url, "storage_conn_id": "shared_s3"}
        folder, kubeconfig = tmp_path_factory.mktemp("airflow"), home.kube.account.kubeconfig
        airflow = stack.enter_context(running_airflow(folder, kubeconfig, settings=variables, fields=fields))
        variables["AIRFLOW_CONN_PROXIED"] = airflow.scheduler.variables["AIRFLOW_CONN_PROXIED"]
        yield SimpleNamespace(
            home=home,
            west=west,
            west_proxy=west_proxy,
            s3=s3,
            airflow=airflow,
            variables=variables,
            shut_down=stack.close,
        )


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
