"""Create many jobs that no controller manages, so they have no pods and end when their status is patched."""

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
JOBS_TO_FINISH = 100
# This spans two of the peer's poll intervals, so that jobs end at every point of an interval.
FINISHING_SECONDS = 20


class Sweep:
    """Creates JobSets as a mapped `KonduktorLaunchOperator` would.

    `triggers` holds the serialized triggers that the operator would defer to.
    """

    kind = "jobsets"

    def __init__(self, kube: Kube, count: int) -> None:
        self.kube = kube
        with ThreadPoolExecutor(4) as pool:
            self._jobs = list(pool.map(self._create, range(count)))
        self.triggers = [self._trigger(job["name"], job["uid"]) for job in self._jobs]

    def finish_some(self, fired: Callable[[], dict[int, float]]) -> dict[str, list[float]]:
        """Complete a random sample of the jobs, and return the milliseconds until each one's trigger fired.

        `fired` returns the time of each event so far, by job index. In the result, "delay" is measured from
        the response to the request that completed the job, and "whole" from the sending of that request.
        """
        times = {}
        for index in random.sample(range(len(self._jobs)), JOBS_TO_FINISH):
            time.sleep(FINISHING_SECONDS / JOBS_TO_FINISH)
            sent = time.time()
            self._finish(self._jobs[index]["name"])
            times[index] = {"whole": sent, "delay": time.time()}

        def all_events() -> dict[int, float] | None:
            events = fired()
            return events if events.keys() == times.keys() else None

        events = wait_until(all_events, "the events", seconds=900, every=5)
        return {
            key: [1000 * (at - times[index][key]) for index, at in events.items()]
            for key in ("delay", "whole")
        }

    def remove(self) -> None:
        """Delete the jobs one by one, since deleting the collection would exceed the one-minute timeout."""
        remove = partial(self.kube.request, "DELETE", self.kind, propagationPolicy="Background")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(remove, (job["name"] for job in self._jobs)))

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
    """Creates batch Jobs, with the triggers that `KubernetesJobOperator` would defer to."""

    kind = "jobs"

    def _manifest(self, index: int) -> dict[str, Any]:
        pod = {"restartPolicy": "Never", "containers": [{"name": "base", "image": stage.IMAGE}]}
        spec = {"managedBy": NOBODY, "template": {"spec": pod}}
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"job-{index}"}, "spec": spec}

    def _trigger(self, name: str, uid: str) -> Trigger:
        from airflow.providers.cncf.kubernetes.triggers.job import KubernetesJobTrigger

        namespace = self.kube.namespace
        return KubernetesJobTrigger(
            name, namespace, [], namespace, "base", kubernetes_conn_id="kubernetes_default"
        ).serialize()

    def _finish(self, name: str) -> None:
        now = time.strftime("%FT%TZ", time.gmtime())
        conditions = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
        status = {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}
        self.kube.patch_status("jobs", name, status)
