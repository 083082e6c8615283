"""Many jobs that no controller manages. They have no pods, and end when their status is patched."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.spec.layers import Defaults
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.prepare.render import plan_of
from airflow_provider_konduktor.triggers.jobset import JobSetTrigger
from benchmarks import stage
from sandbox.waiting import wait_until
from tests.support.following import NOBODY, complete
from tests.support.jobs import task
from tests.support.kube import Kube

Trigger = tuple[str, dict[str, Any]]
RUN_ID = "scheduled__2026-01-01T00:00:00+00:00"
FINISHED = 100
# Two of the peer's intervals, so that a job ends at any moment of one.
FINISHING_SECONDS = 20


class Sweep:
    """JobSets as a mapped `KonduktorLaunchOperator` makes them. `triggers` are as it would defer to them."""

    kind = "jobsets"

    def __init__(self, kube: Kube, count: int) -> None:
        self.kube = kube
        with ThreadPoolExecutor(4) as pool:
            self._made = list(pool.map(self._create, range(count)))
        self.triggers = [self._trigger(each["name"], each["uid"]) for each in self._made]

    def finish_some(self, fired: Callable[[], dict[int, float]]) -> dict[str, list[float]]:
        """`fired` gives the time of each event so far, by index. Returns the milliseconds until each.

        `delay` is from the answer to the request that completed the job, and `whole` from its sending.
        """
        times = {}
        for index in random.sample(range(len(self._made)), FINISHED):
            time.sleep(FINISHING_SECONDS / FINISHED)
            sent = time.time()
            self._finish(self._made[index]["name"])
            times[index] = {"whole": sent, "delay": time.time()}
        events = wait_until(lambda: (found := fired()).keys() == times.keys() and found, "the events", 900, 5)
        return {
            key: [1000 * (at - times[index][key]) for index, at in events.items()]
            for key in ("delay", "whole")
        }

    def remove(self) -> None:
        """One by one, since the server gives a request only a minute."""
        remove = partial(self.kube.request, "DELETE", self.kind, propagationPolicy="Background")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(remove, (each["name"] for each in self._made)))

    def _create(self, index: int) -> dict[str, Any]:
        return self.kube.request("POST", self.kind, body=self._manifest(index)).json()["metadata"]

    def _manifest(self, index: int) -> dict[str, Any]:
        origin = {"dag-id": "sweep", "task-id": "train", "run-id": RUN_ID, "map-index": str(index)}
        variables = {f"AIRFLOW_CTX_{key.upper().replace('-', '_')}": value for key, value in origin.items()}
        spec = task("python train.py", name="train", accelerators="H100:1", envs={"RATE": f"{index}e-6"})
        plan = plan_of(spec, None, None, None, InstallationSettings(variables=variables), Defaults())
        jobset = plan.render(plan.identity(new_token(), self.kube.namespace, origin)).objects[-1]
        jobset["spec"]["managedBy"] = NOBODY
        return jobset

    def _trigger(self, name: str, uid: str) -> Trigger:
        options = {"startup_timeout": 3600, "min_seconds": timings.min_deferral, "owns_job": True}
        return JobSetTrigger(name, self.kube.namespace, uid=uid, **options).serialize()

    def _finish(self, name: str) -> None:
        complete(self.kube, name)


class PeerSweep(Sweep):
    """Jobs, and the triggers of `KubernetesJobOperator`."""

    kind = "jobs"

    def _manifest(self, index: int) -> dict[str, Any]:
        pod = {"restartPolicy": "Never", "containers": [{"name": "base", "image": stage.IMAGE}]}
        spec = {"managedBy": NOBODY, "template": {"spec": pod}}
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"job-{index}"}, "spec": spec}

    def _trigger(self, name: str, uid: str) -> Trigger:
        from airflow.providers.cncf.kubernetes.triggers.job import KubernetesJobTrigger

        space = self.kube.namespace
        return KubernetesJobTrigger(
            name, space, [], space, "base", kubernetes_conn_id="kubernetes_default"
        ).serialize()

    def _finish(self, name: str) -> None:
        now = time.strftime("%FT%TZ", time.gmtime())
        conditions = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
        status = {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}
        self.kube.patch_status("jobs", name, status)
