"""What waiting costs: the CPU of some processes, and the requests of a service account."""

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
    """The API server counts its requests apart, since it has a FlowSchema of its own."""

    kube: Kube
    name: str
    kubeconfig: Path

    def requests(self) -> float:
        wanted = f'apiserver_flowcontrol_dispatched_requests_total{{flow_schema="{self.name}"'
        lines = self.kube("get", "--raw=/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(wanted))


@contextmanager
def account(kube: Kube) -> Iterator[Account]:
    name, space = f"counted-{uuid.uuid4().hex[:8]}", kube.namespace
    kube("create", "serviceaccount", name)
    kube("create", "rolebinding", name, "--clusterrole=cluster-admin", f"--serviceaccount={space}:{name}")
    who = {"kind": "ServiceAccount", "serviceAccount": {"name": name, "namespace": space}}
    what = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
    spec = {
        "matchingPrecedence": 2,
        "priorityLevelConfiguration": {"name": "exempt"},
        "rules": [{"subjects": [who], "resourceRules": [what]}],
    }
    schema = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": "FlowSchema", "spec": spec}
    kube.create(schema | {"metadata": {"name": name}})
    try:
        with tempfile.TemporaryDirectory() as folder:
            made = Account(kube, name, Path(folder, "kubeconfig"))
            token = kube("create", "token", name, "--duration=6h").strip()
            made.kubeconfig.write_text(kube.config_as({"token": token}))
            own = Kube(made.kubeconfig, space)
            wait_until(lambda: own("get", "serviceaccounts", check=False) and made.requests(), "it to count")
            yield made
    finally:
        kube("delete", "flowschema", name)


def cpu_milliseconds(*pids: int) -> float:
    """From each process's own clock, since a tick of 10 ms is more than an idle minute takes."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids) * 1000


def each_minute(*meters: Callable[[], float]) -> list[list[float]]:
    """For each meter, by how much it rose in each of a few minutes."""
    began, readings = time.monotonic(), []
    for minute in range(MINUTES + 1):
        time.sleep(max(began + 60 * minute - time.monotonic(), 0))
        readings.append([meter() for meter in meters])
    return [[after - before for before, after in pairwise(each)] for each in zip(*readings, strict=True)]
