"""Measure the start barrier: the time from the start of the last of four ranks until all are in `run`."""

import os
import re
import uuid
from collections.abc import Iterator

from airflow_provider_konduktor import render
from benchmarks import stage
from benchmarks.figures import Figure
from sandbox.waiting import wait_until
from tests.support.jobs import pod_of, task
from tests.support.kube import Kube

RUNS = 5
RANKS = 4
# This prints two times since the node booted: the start of process 1 in ticks, and the present in seconds.
RUN = "echo times $(cut -d ' ' -f 22 /proc/1/stat) $(cut -d ' ' -f 1 /proc/uptime)"
# The baseline is a barrier in which the other ranks connect to rank 0 by its DNS name.
DNS_BARRIER = f"""
if [ "$RANK" = 0 ]; then
    nc -ll -p 29500 -e sh -c 'read rank; touch /tmp/came-$rank; echo go' &
    until [ "$(ls /tmp | grep -c came-)" = {RANKS - 1} ]; do sleep 0.05; done
else
    first=$KONDUKTOR_JOB_NAME-workers-0-0.$KONDUKTOR_JOB_NAME
    until [ "$(echo $RANK | nc -w 2 $first 29500 2>/dev/null)" = go ]; do sleep 0.1; done
fi
{RUN}
sleep 1
"""


def figures() -> Iterator[Figure]:
    with stage.namespace() as kube:
        for rank_0_last, case, goal in ((True, "rank 0 last", 1 / 15), (False, "all at once", None)):
            pairs = [
                [_time_barrier(kube, rank_0_last, use_dns) for use_dns in (False, True)] for _ in range(RUNS)
            ]
            ours, peer = zip(*pairs, strict=True)
            name = f"Four ranks, {case}: from the last start until all run"
            yield Figure(name, "s", ours, "The same pods, waiting for rank 0's DNS name", peer, goal)


def _time_barrier(kube: Kube, rank_0_last: bool, use_dns: bool) -> float:
    """Run one job, and return the seconds from its last container's start until all ranks are in `run`."""
    *others, jobset = render(task(RUN, name=f"meet-{uuid.uuid4().hex[:6]}", num_nodes=RANKS))
    if use_dns:
        pod_of(jobset)["containers"][0]["command"] = ["sh", "-c", DNS_BARRIER.replace("$", "$$")]
    if rank_0_last:
        pod_of(jobset)["schedulingGates"] = [{"name": "example.com/held"}]
    stage.create(kube, [*others, jobset])
    if rank_0_last:
        _start_rank_0_last(kube)
    wait_until(lambda: kube.get("jobsets")[0].get("status", {}).get("terminalState"), "the job", every=1)
    matches = [re.search(r"times (\d+) (\S+)", kube.log(pod)) for pod in kube.names("pods")]
    assert len(matches) == RANKS
    kube.request("DELETE", "jobsets")
    wait_until(lambda: not kube.names("pods"), "the pods to go")
    last_start = max(int(match[1]) for match in matches) / os.sysconf("SC_CLK_TCK")
    return max(float(match[2]) for match in matches) - last_start


def _start_rank_0_last(kube: Kube) -> None:
    """Release rank 0 only after the other ranks are running, as when its node is the last to come up.

    On a single node, all the pods would otherwise get their addresses at once.
    """
    wait_until(lambda: len(kube.names("pods")) == RANKS, "the pods")
    first, *others = kube.names("pods")
    for pod in others:
        kube.patch("pod", pod, {"spec": {"schedulingGates": None}})
    running = "--field-selector=status.phase=Running"
    wait_until(lambda: len(kube.get("pods", running)) == len(others), "the other ranks to start")
    kube.patch("pod", first, {"spec": {"schedulingGates": None}})
