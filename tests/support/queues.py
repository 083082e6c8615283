"""Creates a Kueue queue for one test."""

from contextlib import contextmanager

from airflow_provider_konduktor._core.kube.objects import condition
from sandbox.waiting import wait_until

API = "kueue.x-k8s.io/v1beta2"
# A job that requests this much CPU uses the queue's whole quota.
WHOLE_QUEUE = "10m+"


class Queue:
    def __init__(self, kube, suffix=""):
        self.kube = kube
        self.name = kube.namespace + suffix

    def keys(self, urgent=False, **labels):
        """Return the keys of a task file whose job uses the queue's whole quota."""
        priority = {"kueue.x-k8s.io/priority-class": self.name} if urgent else {}
        return {"cpus": WHOLE_QUEUE, "labels": {"kueue.x-k8s.io/queue-name": self.name} | priority | labels}

    def quota(self, amount, resource="cpu"):
        flavor = {"name": self.name, "resources": [{"name": resource, "nominalQuota": amount}]}
        return {"resourceGroups": [{"coveredResources": [resource], "flavors": [flavor]}]}

    def admitted(self):
        [found] = self.kube.get("clusterqueues", f"--field-selector=metadata.name={self.name}")
        return found["status"]["admittedWorkloads"]

    def change(self, spec):
        self.kube.patch("clusterqueue", self.name, {"spec": spec})

        def is_noted():
            [found] = self.kube.get("clusterqueues", f"--field-selector=metadata.name={self.name}")
            return condition(found, "Active")["observedGeneration"] == found["metadata"]["generation"]

        wait_until(is_noted, "Kueue to note the change")

    def workload(self, ref):
        found = self.kube.get("workloads", f"--selector=kueue.x-k8s.io/job-uid={ref.uid}")
        return found[0] if found else None


@contextmanager
def fresh_queue(kube, amount="10m", resource="cpu", suffix=""):
    queue = Queue(kube, suffix)
    policy = {"namespaceSelector": {}, "preemption": {"withinClusterQueue": "LowerPriority"}}
    objects = {
        # Admission then adds a node selector to the JobSet, as it does on a real cluster.
        "ResourceFlavor": {"spec": {"nodeLabels": {"kubernetes.io/os": "linux"}}},
        "WorkloadPriorityClass": {"value": 100},
        "ClusterQueue": {"spec": policy | queue.quota(amount, resource)},
        "LocalQueue": {"spec": {"clusterQueue": queue.name}},
    }
    for kind, content in objects.items():
        kube.create({"apiVersion": API, "kind": kind, "metadata": {"name": queue.name}, **content})
    kube("wait", f"localqueue/{queue.name}", "--for=condition=Active", "--timeout=120s")
    try:
        yield queue
    finally:
        kube("delete", ",".join(objects), queue.name, "--wait=false")
