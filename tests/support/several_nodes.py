"""Runs a separate cluster with several real nodes, whose power and network a test may cut."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from airflow_provider_konduktor._core.kube.objects import condition
from sandbox import images, lifecycle
from sandbox.buckets import Buckets
from sandbox.layout import Layout
from sandbox.waiting import wait_until
from sandbox.workers import Worker
from tests.support.kube import Kube

IMAGES = (images.PAUSE, "busybox:1.37", "busybox:1.37-musl", "rclone/rclone:1.73.3")
# Kubernetes marks a silent node after this long, in place of its default of 50 s.
QUICK_GRACE = 12


class SeveralNodes:
    """The first node runs the control plane and the bucket, and is cordoned. Jobs run on `workers`."""

    def __init__(self, layout, count, tags):
        self.layout = layout
        self.kube = Kube(layout.kubeconfig)
        self.workers = {each.name: each for each in (Worker(layout, n + 1, tags) for n in range(count))}
        self.kube("cordon", "sandbox")
        self.restore()

    def __getitem__(self, name):
        return self.workers[name]

    @property
    def buckets(self):
        lifecycle.add(self.layout, "s3")
        return Buckets.of(self.layout)

    def bring_back(self, name):
        worker = self.workers[name]
        worker.reconnect() if worker.has_power else worker.power_on()

    def is_usable(self, name):
        node = next((each for each in self._nodes() if each["metadata"]["name"] == name), None)
        return node and condition(node, "Ready").get("status") == "True" and not node["spec"].get("taints")

    def wait_until_marked(self, name):
        wait_until(lambda: not self.is_usable(name), f"Kubernetes to notice that {name} is silent")

    def restore(self):
        """Bring back every node, and wait until pods can be scheduled on it."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.bring_back, self.workers))
        for node in self._nodes():
            if node["metadata"]["name"] in self.workers and node["spec"].get("unschedulable"):
                self.kube("uncordon", node["metadata"]["name"])
        wait_until(lambda: all(map(self.is_usable, self.workers)), "every node to be ready")

    def _nodes(self):
        return self.kube.get_all("/api/v1/nodes")


@contextmanager
def several_nodes(folder, count=3, tags=IMAGES, node_grace=QUICK_GRACE):
    layout = Layout(folder)
    # The first node runs no pod, so it needs none of the images.
    with lifecycle.running(layout, [images.PAUSE], node_grace=node_grace):
        lifecycle.install(tags)
        yield SeveralNodes(layout, count, tags)
    shutil.rmtree(layout.node)
