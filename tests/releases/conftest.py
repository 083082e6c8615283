"""Gives each module a cluster of its own, to which its tests add a gateway or autoscalers."""

import pytest

from tests.support.serving_cluster import IMAGES, serving_cluster


@pytest.fixture(scope="module")
def cluster(sandbox, tmp_path_factory, request):
    tags, workers = getattr(request.module, "IMAGES", IMAGES), getattr(request.module, "WORKERS", 1)
    with serving_cluster(tmp_path_factory.mktemp("serving"), tags, workers) as cluster:
        cluster.add("gateway")
        yield cluster


@pytest.fixture
def kube(cluster):
    with cluster.kube.fresh_namespace() as kube:
        yield kube
