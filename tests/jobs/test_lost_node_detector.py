"""Tests when kubelets are asked and nodes count as lost, on a simulated clock."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from airflow_provider_konduktor._core.monitor import lost_nodes
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.timings import timings

START = 1000


@pytest.fixture
def cluster(monkeypatch):
    """Return a clock, and kubelets that answer unless their node is in `silent`."""
    cluster = SimpleNamespace(now=START, silent=set(), asked=[])

    async def answers(client, pod):
        cluster.asked.append(pod.node)
        return pod.node not in cluster.silent

    monkeypatch.setattr(lost_nodes, "time", SimpleNamespace(time=lambda: cluster.now))
    monkeypatch.setattr(lost_nodes, "_kubelet_answers", answers)
    return cluster


def running_on(node):
    status = {"phase": "Running", "startTime": "", "conditions": [{"type": "Ready", "status": "True"}]}
    return Pod({"metadata": {"name": node}, "spec": {"nodeName": node}, "status": status})


PODS = [running_on("a"), running_on("b")]


def check(detector, suspect_all_at=math.inf):
    return asyncio.run(detector.check(PODS, suspect_all_at))


def test_the_kubelets_of_a_healthy_job_are_never_asked(cluster):
    detector = lost_nodes.LostNodeDetector(None)
    assert check(detector) == {}
    assert (cluster.asked, detector.wake_at) == ([], math.inf)


def test_a_node_is_lost_once_it_has_been_silent_for_long_enough_while_another_answers(cluster):
    detector, cluster.silent = lost_nodes.LostNodeDetector(None), {"a"}
    while not (lost := check(detector, suspect_all_at=START)):
        cluster.now = detector.wake_at
    assert lost == {"a": START}
    assert cluster.now == START + timings.suspect_node_silence


def test_a_kubelet_that_was_just_asked_is_asked_again_soon_after_a_crash(cluster):
    """The surviving rank reports a lost heartbeat, stops reporting it when it exits, and then fails."""
    detector, cluster.silent = lost_nodes.LostNodeDetector(None), {"a"}
    check(detector, suspect_all_at=START)
    check(detector)
    check(detector, suspect_all_at=START + timings.pod_stop_time)
    assert detector.wake_at == START + timings.kubelet_probe_interval
