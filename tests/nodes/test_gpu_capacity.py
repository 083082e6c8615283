"""Tests the count of free and total GPUs of each type."""

from dataclasses import astuple

import pytest

from airflow_provider_konduktor import KonduktorHook
from tests.support.nodes import FAULTY, GPU

pytestmark = pytest.mark.slow


def test_the_count_includes_gpus_used_in_every_namespace_and_gpus_on_unavailable_nodes(nodes):
    hook, l4 = KonduktorHook(nodes.conn_id()), {"cloud.google.com/gke-accelerator": "nvidia-l4"}
    nodes.add("down", 4, l4)
    nodes.add("cordoned", 2, l4, ready=True, unschedulable=True)
    nodes.add("faulty", 1, l4, ready=True, taints=[FAULTY])
    with nodes.kube.fresh_namespace() as other:

        def container(name, gpus, **more):
            return {
                "name": name,
                "image": "busybox:1.37",
                "command": ["sleep", "999"],
                "resources": {"limits": {GPU: gpus}},
            } | more

        spec = {
            "initContainers": [container("side", 1, restartPolicy="Always"), container("init", 2)],
            "containers": [container("main", 1)],
        }
        other.request(
            "POST", "pods", body={"metadata": {"name": "a"}, "spec": spec | {"nodeName": "sandbox"}}
        )
        nodes.hold_gpus(2)
        assert list(map(str, hook.gpus())) == ["NVIDIA-L4: 7, 7 unavailable", f"unlabelled {GPU}: 8"]
        nodes.account.grant(None, "cluster-usage")
        counted = list(map(astuple, hook.gpus()))
        other.request("DELETE", "pods", gracePeriodSeconds=0)
    assert counted == [("NVIDIA-L4", GPU, 3, 7, 7, 0, 0), ("unlabelled", GPU, 1, 8, 0, 3, 3)]
