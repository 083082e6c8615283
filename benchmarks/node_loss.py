"""Measure the time from a node's power cut or partition until all ranks are in `run` again."""

import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

from airflow_provider_konduktor import KonduktorHook
from benchmarks.figures import Figure
from sandbox import SandboxError
from sandbox.waiting import wait_until
from tests.support.accounts import Account
from tests.support.buckets import S3Prefix
from tests.support.jobs import driver_and_workers, pod_of
from tests.support.kube import Kube
from tests.support.several_nodes import SeveralNodes, several_nodes
from tests.support.training import CRASH, HANG, WHOLE_NODE, node_of, on_whole_nodes

FAULTS = 20
PEER_SECONDS = 420
# Each case is the fault, the rank whose node it hits, and what the other rank then does.
CASES = list(itertools.product(("cut_power", "partition"), (0, 1), (HANG, CRASH)))
# All nodes share the machine's kernel, and so its uptime.
SAY_TIME = "echo \"runs since $(cut -d ' ' -f 1 /proc/uptime)\""


def figures() -> Iterator[Figure]:
    cases = list(itertools.islice(itertools.cycle(CASES), FAULTS))
    with (
        tempfile.TemporaryDirectory(prefix="konduktor-bench-") as folder,
        several_nodes(Path(folder), count=12, node_grace=None) as cluster,
        ThreadPoolExecutor(4) as pool,
    ):
        # The runs mostly wait, so four go on at once, each on three nodes of its own.
        lanes = [Lane(cluster, [f"node-{3 * lane + n}" for n in (1, 2, 3)]) for lane in range(4)]
        saving = pool.submit(lanes[0].measure, cases, checkpoints=True)
        halves = [
            pool.submit(lanes[1 + n].measure, cases[n * 10 : n * 10 + 10], checkpoints=False) for n in (0, 1)
        ]
        peer = pool.submit(lanes[3].plain_jobsets)
        results = {"with": saving.result(), "without": [each for half in halves for each in half.result()]}
        peer_seconds = peer.result()
    peer_name = f"A plain JobSet, given up after {PEER_SECONDS} s"
    for kind, seconds in results.items():
        name = f"Two ranks {kind} checkpoints: from a node's loss until both run again"
        yield Figure(name, "s", seconds, peer_name, peer_seconds)
        yield Figure("The same, the median", "s", [statistics.median(seconds)], goal=75)
        yield Figure("The same, the longest", "s", [max(seconds)], goal=120)


class QuietHook(KonduktorHook):
    """Keeps the jobs' logs out of the table that the benchmark prints."""

    log = Mock()


class Lane:
    """Three nodes, on which one job of two ranks runs at a time."""

    def __init__(self, cluster: SeveralNodes, nodes: list[str]) -> None:
        self._cluster = cluster
        self._selector = {"lane": nodes[0]}
        self._s3 = S3Prefix(cluster.buckets)
        cluster.kube("label", "nodes", *nodes, f"lane={nodes[0]}")

    def measure(self, cases: list[tuple[str, int, str]], checkpoints: bool) -> list[float]:
        with self._cluster.kube.fresh_namespace() as kube:
            hook = self._hook(kube)
            return [self._recovery_seconds(kube, hook, *case, checkpoints) for case in cases]

    def _hook(self, kube: Kube) -> KonduktorHook:
        """Return a hook that has only the role `jobs`, and so cannot read nodes."""
        conn_id = kube.namespace.replace("-", "_")
        extra = {
            "kube_config_path": str(Account(kube, "trainer", "jobs").kubeconfig),
            "namespace": kube.namespace,
        }
        extra |= {"bucket": self._s3.url, "storage_conn_id": f"{conn_id}_s3"}
        os.environ[f"AIRFLOW_CONN_{conn_id.upper()}"] = json.dumps({"conn_type": "konduktor", "extra": extra})
        os.environ[f"AIRFLOW_CONN_{conn_id.upper()}_S3"] = json.dumps(self._s3.connection)
        return QuietHook(conn_id)

    def _recovery_seconds(
        self, kube: Kube, hook: KonduktorHook, fault: str, rank: int, then: str, checkpoints: bool
    ) -> float:
        save = "echo 1 > $KONDUKTOR_CHECKPOINT_DIR/step; " if checkpoints else ""
        run = f"{SAY_TIME}; [ $RESTART_ATTEMPT = 0 ] || exit 0; {save}{then}"
        spec = on_whole_nodes(run, num_nodes=2, job_config={"checkpoint_seconds": 2} if checkpoints else {})
        spec["config"]["kubernetes"]["pod_config"]["spec"]["nodeSelector"] = self._selector
        job = hook.launch(spec)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(hook.wait, job.name, uid=job.uid, timeout=600)
            node = [node_of(kube, number) for number in (0, 1)][rank]
            sign = "saved a checkpoint" if checkpoints else "runs since"
            wait_until(lambda: any(sign in line for line in hook.logs(job.name)), "the job to run")
            began = _uptime()
            getattr(self._cluster[node], fault)()
            assert waiting.result().restarts == 1
        lines = (line for number in (0, 1) for line in hook.logs(job.name, rank=number))
        seconds = max(float(line.split()[-1]) for line in lines if line.startswith("runs since")) - began
        self._clean_up(kube, node)
        return seconds

    def plain_jobsets(self) -> list[float]:
        """Return the same time for a JobSet that may restart, after a power cut and after a partition."""
        times = []
        with self._cluster.kube.fresh_namespace() as kube:
            for fault in ("cut_power", "partition"):
                jobset = driver_and_workers("plain", HANG, HANG, failurePolicy={"maxRestarts": 3})
                del jobset["spec"]["replicatedJobs"][0], jobset["spec"]["successPolicy"]
                pod_of(jobset)["containers"][0] |= WHOLE_NODE
                pod_of(jobset)["nodeSelector"] = self._selector
                kube.request("POST", "jobsets", body=jobset)
                node_of(kube, 0)
                node, first = node_of(kube, 1), set(kube.names("pods"))
                began = _uptime()
                getattr(self._cluster[node], fault)()
                with suppress(SandboxError):
                    wait_until(
                        lambda first=first: len(_running(kube) - first) == 2, "a restart", PEER_SECONDS
                    )
                times.append(min(_uptime() - began, PEER_SECONDS))
                self._clean_up(kube, node)
        return times

    def _clean_up(self, kube: Kube, node: str) -> None:
        kube.request("DELETE", "jobsets")
        self._cluster.bring_back(node)
        wait_until(lambda: self._cluster.is_usable(node) and not kube.names("pods"), "the nodes to be free")


def _running(kube: Kube) -> set[str]:
    return {pod["metadata"]["name"] for pod in kube.get("pods", "--field-selector=status.phase=Running")}


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
