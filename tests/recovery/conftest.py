"""Gives each module of this folder a cluster of its own with three real nodes.

The fixtures `kube`, `hook` and `s3` are those of that cluster. The provider has only the role `jobs`, and so
cannot read nodes.
"""

import pytest

from airflow_provider_konduktor import KonduktorHook
from airflow_provider_konduktor._core.timings import timings
from sandbox import lifecycle
from sandbox.waiting import wait_until
from tests.support.accounts import Account
from tests.support.buckets import S3Prefix
from tests.support.several_nodes import several_nodes
from tests.support.training import Launch

# These are shortened in step with the cluster's own grace period for a silent node.
QUICK_TIMINGS = {
    "node_marks_spread": 5,
    "unready_probe_interval": 2,
    "unready_node_silence": 14,
    "scale_up_reaction": 2,
    "first_room_pause": 3,
    "longest_room_pause": 6,
    "node_start_timeout": 5,
}


@pytest.fixture(scope="module")
def cluster(sandbox, tmp_path_factory):
    with several_nodes(tmp_path_factory.mktemp("nodes")) as cluster:
        yield cluster


@pytest.fixture
def kube(cluster, monkeypatch):
    for name, seconds in QUICK_TIMINGS.items():
        monkeypatch.setattr(timings, name, seconds)
    with cluster.kube.fresh_namespace() as kube:
        yield kube
        kube.request("DELETE", "jobsets")
        cluster.restore()
    wait_until(lambda: not kube.names("pods"), "the pods to give back their GPUs")


@pytest.fixture
def account(kube):
    return Account(kube, "trainer", "jobs", "serving")


@pytest.fixture
def s3(cluster):
    return S3Prefix(cluster.buckets)


@pytest.fixture
def conn_id(kube, account, connection, s3):
    bucket = {"bucket": s3.url, "storage_conn_id": connection(**s3.connection)}
    return connection(kube_config_path=str(account.kubeconfig), namespace=kube.namespace, **bucket)


@pytest.fixture
def hook(conn_id):
    return KonduktorHook(conn_id)


@pytest.fixture
def launch(conn_id):
    """Return a function that makes a task instance for a spec. Its keywords are the operator's."""
    return lambda spec, **arguments: Launch(conn_id, spec, **arguments)


@pytest.fixture
def kueue(cluster):
    lifecycle.add(cluster.layout, "kueue")
