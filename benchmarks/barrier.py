"""Four ranks, from the start of the last one's container until all are in `run`."""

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
# Both are the time since the node booted: when process 1 started, in ticks, and now, in seconds.
RUN = "echo times $(cut -d ' ' -f 22 /proc/1/stat) $(cut -d ' ' -f 1 /proc/uptime)"
BY_NAME = f"""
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
        for late, case, goal in ((True, "rank 0 last", 1 / 15), (False, "all at once", None)):
            turns = [[_meet(kube, late, by_name) for by_name in (False, True)] for _ in range(RUNS)]
            ours, peer = zip(*turns, strict=True)
            name = f"Four ranks, {case}: from the last start until all run"
            yield Figure(name, "s", ours, "The same pods, waiting for rank 0's DNS name", peer, goal)


def _meet(kube: Kube, late: bool, by_name: bool) -> float:
    *others, jobset = render(task(RUN, name=f"meet-{uuid.uuid4().hex[:6]}", num_nodes=RANKS))
    if by_name:
        pod_of(jobset)["containers"][0]["command"] = ["sh", "-c", BY_NAME.replace("$", "$$")]
    if late:
        pod_of(jobset)["schedulingGates"] = [{"name": "example.com/held"}]
    stage.create(kube, [*others, jobset])
    if late:
        _start_rank_0_last(kube)
    wait_until(lambda: kube.get("jobsets")[0].get("status", {}).get("terminalState"), "the job", every=1)
    found = [re.search(r"times (\d+) (\S+)", kube.log(pod)) for pod in kube.names("pods")]
    assert len(found) == RANKS
    kube.request("DELETE", "jobsets")
    wait_until(lambda: not kube.names("pods"), "the pods to go")
    last_start = max(int(each[1]) for each in found) / os.sysconf("SC_CLK_TCK")
    return max(float(each[2]) for each in found) - last_start


def _start_rank_0_last(kube: Kube) -> None:
    """As when its node is the last to come up. On one node, all would get their addresses at once."""
    first, *others = wait_until(lambda: len(names := kube.names("pods")) == RANKS and names, "the pods")
    for pod in others:
        kube.patch("pod", pod, {"spec": {"schedulingGates": None}})
    running = "--field-selector=status.phase=Running"
    wait_until(lambda: len(kube.get("pods", running)) == len(others), "the other ranks to start")
    kube.patch("pod", first, {"spec": {"schedulingGates": None}})
