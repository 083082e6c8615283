"""Injects faults into the cluster: its nodes, its pods and its bucket, in a seeded order."""

from collections import Counter
from typing import ClassVar

from sandbox.buckets import S3_PORT
from tests.soak.chaos import Chaos
from tests.support.training import live_pods


class NodeChaos(Chaos):
    """Harms one node at a time, so that most nodes always answer."""

    faults_per_round: ClassVar = Counter(["cut_power", "partition", "partition_but_for_the_bucket"])
    pause_seconds = (30, 60)
    # The shortest end before anything has noticed, and the longest after the job has moved.
    fault_seconds = (2, 40)

    def __init__(self, cluster, random, over):
        super().__init__(random, over)
        self._cluster = cluster

    def cut_power(self):
        self._for_a_while(lambda worker: worker.cut_power())

    def partition(self):
        self._for_a_while(lambda worker: worker.partition())

    def partition_but_for_the_bucket(self):
        self._for_a_while(lambda worker: worker.partition(except_port=S3_PORT))

    def _for_a_while(self, harm):
        harm(self._random.choice(list(self._cluster.workers.values())))
        self._over.wait(self._random.uniform(*self.fault_seconds))
        self._cluster.restore()


class PodChaos(Chaos):
    faults_per_round: ClassVar = Counter(evict=3, stop_the_bucket=1)
    pause_seconds = (10, 30)

    def __init__(self, kube, outage, random, over):
        super().__init__(random, over)
        self._kube = kube
        self._outage = outage

    def evict(self):
        # If one job took all the evictions, it would rightly fail for max_disruptions.
        if len(pods := live_pods(self._kube)) < 4:
            return False
        return self._kube.evict(self._random.choice(pods)["metadata"]["name"], may_be_gone=True)

    def stop_the_bucket(self):
        self._outage.begin()
        self._over.wait(self._random.uniform(1, 10))
        self._outage.end()
