"""Manages the second sandbox's real node and fake Node objects, and runs the node operators on them."""

import json
import uuid
from unittest.mock import Mock, patch

from airflow_provider_konduktor import ClusterError, KonduktorHook
from sandbox.waiting import wait_until
from tests.support.accounts import Account

REAL, GPU = "sandbox", "nvidia.com/gpu"
FAULTY = {"key": "trainy.konduktor.ai/faulty", "value": "true", "effect": "NoSchedule"}
HEALTH = "airflow-provider-konduktor/health"
# These lines are worded as NVIDIA's driver words them.
XID_13 = "NVRM: Xid (PCI:0000:cb:00): 13, pid=7312, name=python, Graphics SM Warp Exception on (GPC 7, TPC 7)"
XID_48 = "NVRM: Xid (PCI:0000:1a:00): 48, pid='<unknown>', name=<unknown>, An uncorrectable double bit error"
XID_79 = "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
OFF_THE_BUS = "Xid 79 on 0000:3b:00 (the GPU fell off the bus)"


class Run:
    """Calls an operator's `execute`. `report` is what it returned or, after a `ClusterError`, its XComs."""

    def __init__(self, operator):
        self.error, ti, log = None, Mock(), Mock()
        try:
            with patch.object(type(operator), "log", log), patch.object(KonduktorHook, "log", log):
                self.report = operator.execute({"task": operator, "ti": ti})
        except ClusterError as error:
            self.error, self.report = str(error), dict(call.args for call in ti.xcom_push.call_args_list)
        self.log = "\n".join(call.args[0] % call.args[1:] for call in log.method_calls)

    @property
    def found(self):
        """Return the parts of the report that are not empty."""
        return {key: value for key, value in self.report.items() if value}


class Nodes:
    def __init__(self, kube, connection, folder):
        self.kube = kube
        self.kernel_log = folder / "kern.log"
        self.kernel_log.write_text("")
        self.account = Account(kube, "keeper", "probes", "cluster-nodes")
        self._connection = connection
        self._labels = self.get()["metadata"]["labels"]

    def conn_id(self, **fields):
        own = {"kube_config_path": str(self.account.kubeconfig)} if "kube_config_secret" not in fields else {}
        return self._connection(namespace=self.kube.namespace, **own, **fields)

    def run(self, kind, fields=(), **arguments):
        return Run(kind(task_id="task", konduktor_conn_id=self.conn_id(**dict(fields)), **arguments))

    def write_kernel_log(self, *lines):
        """Append lines to the kernel log of the real node."""
        with self.kernel_log.open("a") as log:
            log.writelines(
                f"Dec 30 00:00:00 sandbox kernel: [{uuid.uuid4().int % 10**9}.5] {x}\n" for x in lines
            )

    def add(self, name, gpus=8, labels=None, ready=False, **spec):
        """Create a Node object that has no kubelet."""
        offer = {GPU: str(gpus), "pods": "99", "cpu": "99", "memory": "999Gi"}
        status = {
            "capacity": offer,
            "allocatable": offer,
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        node = {"metadata": {"name": name, "labels": labels or {}}, "spec": spec, "status": status}
        return self.kube.post("/api/v1/nodes", node)

    def get(self, name=REAL):
        return next(each for each in self.kube.get_all("/api/v1/nodes") if each["metadata"]["name"] == name)

    def new_labels(self):
        return dict(self.get()["metadata"]["labels"].items() - self._labels.items())

    def tainted(self):
        nodes = self.kube.get_all("/api/v1/nodes")
        return sorted(
            each["metadata"]["name"]
            for each in nodes
            if any(FAULTY.items() <= taint.items() for taint in each["spec"].get("taints", ()))
        )

    def record(self):
        return json.loads(self.get()["metadata"]["annotations"][HEALTH])

    def hold_gpus(self, count, node=REAL, name="holder"):
        container = {"name": "main", "image": "busybox:1.37", "command": ["sleep", "999"]}
        container["resources"] = {"limits": {GPU: str(count)}}
        spec = {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 1}
        self.kube.request("POST", "pods", body={"metadata": {"name": name}, "spec": spec})

    def wait_until_probes_deleted(self):
        def probes():
            return self.kube.get("jobs,pods", "--selector=airflow-provider-konduktor/probe")

        wait_until(lambda: not probes(), "the Jobs and their pods to go")

    def restore(self):
        self.kube.request("DELETE", "jobsets")
        self.kube.request("DELETE", "jobs", propagationPolicy="Background")
        for each in self.kube.get_all("/api/v1/nodes"):
            if each["metadata"]["name"] != REAL:
                self.kube.delete(f"/api/v1/nodes/{each['metadata']['name']}")
        metadata = {"labels": dict.fromkeys(self.new_labels()), "annotations": {HEALTH: None}}
        self.kube.patch("node", REAL, {"metadata": metadata, "spec": {"taints": None, "unschedulable": None}})

        def emptied():
            return not self.kube.request("DELETE", "pods", gracePeriodSeconds=0).json()["items"]

        wait_until(emptied, "the pods to give back their GPUs")
