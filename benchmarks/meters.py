"""Measure the CPU time of processes, and the API requests of a service account."""

import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from sandbox.waiting import wait_until
from tests.support.kube import Kube

MINUTES = 3


@dataclass
class Account:
    """A service account with its own FlowSchema, so that the API server counts its requests separately."""

    kube: Kube
    name: str
    kubeconfig: Path

    def requests(self) -> float:
        """Return how many requests the account has made so far."""
        prefix = f'apiserver_flowcontrol_dispatched_requests_total{{flow_schema="{self.name}"'
        lines = self.kube("get", "--raw=/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))


@contextmanager
def account(kube: Kube) -> Iterator[Account]:
    """Create an Account with full access to the namespace, and yield it once its requests are counted."""
    name = f"counted-{uuid.uuid4().hex[:8]}"
    namespace = kube.namespace
    kube("create", "serviceaccount", name)
    kube("create", "rolebinding", name, "--clusterrole=cluster-admin", f"--serviceaccount={namespace}:{name}")
    subject = {"kind": "ServiceAccount", "serviceAccount": {"name": name, "namespace": namespace}}
    rule = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
    spec = {
        "matchingPrecedence": 2,
        "priorityLevelConfiguration": {"name": "exempt"},
        "rules": [{"subjects": [subject], "resourceRules": [rule]}],
    }
    schema = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": "FlowSchema", "spec": spec}
    kube.create(schema | {"metadata": {"name": name}})
    try:
        with tempfile.TemporaryDirectory() as folder:
            counted = Account(kube, name, Path(folder, "kubeconfig"))
            token = kube("create", "token", name, "--duration=6h").strip()
            counted.kubeconfig.write_text(kube.config_as({"token": token}))
            client = Kube(counted.kubeconfig, namespace)
            wait_until(
                lambda: client("get", "serviceaccounts", check=False) and counted.requests(), "it to count"
            )
            yield counted
    finally:
        kube("delete", "flowschema", name)


def cpu_milliseconds(*pids: int) -> float:
    """Return the total CPU time that the processes have used.

    This reads each process's CPU clock, because /proc counts in ticks of 10 ms, which is more than an idle
    minute uses.
    """
    # The expression is Linux's clock ID for a process, as clock_getcpuclockid(3) returns it.
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids) * 1000


def each_minute(*meters: Callable[[], float]) -> list[list[float]]:
    """Return, for each meter, how much it rose in each of the next MINUTES minutes."""
    began = time.monotonic()
    readings = []
    for minute in range(MINUTES + 1):
        time.sleep(max(began + 60 * minute - time.monotonic(), 0))
        readings.append([meter() for meter in meters])
    return [[after - before for before, after in pairwise(series)] for series in zip(*readings, strict=True)]
