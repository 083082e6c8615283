"""Provides task files and JobSets for tests, and a handle on a running job."""

import pytest

from airflow_provider_konduktor import JobFailed
from sandbox.waiting import wait_until

# This script blocks a rank until the test calls `release`.
HOLD = "until [ -e /konduktor/output/go ]; do sleep 0.25; done"
RESOURCES = (
    *("cpus", "memory", "accelerators", "image_id", "labels", "job_config", "job_recovery"),
    *("use_spot", "ordered", "any_of"),
)


def task(run, **keys):
    resources = {"image_id": "busybox:1.37"} | {key: keys.pop(key) for key in RESOURCES if key in keys}
    return {"run": run, "resources": resources} | keys


def pod_config(**spec):
    """Return the keys of a task file that give its pods this spec."""
    return {"config": {"kubernetes": {"pod_config": {"spec": spec}}}}


def job_of(jobset, index=0):
    return jobset["spec"]["replicatedJobs"][index]["template"]["spec"]


def pod_of(jobset, index=0):
    return job_of(jobset, index)["template"]["spec"]


def driver_and_workers(name, driver, workers, **spec):
    """Return a JobSet manifest as a user would write it. It succeeds when its driver does."""

    def replicated(name, script, replicas, pods):
        container = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", script]}
        pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]}
        job = {"parallelism": pods, "completions": pods, "backoffLimit": 0, "template": {"spec": pod}}
        return {"name": name, "replicas": replicas, "template": {"spec": job}}

    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": name},
        "spec": {
            "successPolicy": {"operator": "All", "targetReplicatedJobs": ["driver"]},
            "replicatedJobs": [replicated("driver", driver, 1, 1), replicated("workers", workers, 1, 2)],
            **spec,
        },
    }


class Pods:
    """Gives access to the pods of one replicated job in the test's namespace."""

    def __init__(self, kube, replicated_job="workers"):
        self.kube = kube
        self._selector = f"jobset.sigs.k8s.io/replicatedjob-name={replicated_job}"

    def pod(self, rank, attempt=0):
        labels = (
            f"batch.kubernetes.io/job-completion-index={rank},jobset.sigs.k8s.io/restart-attempt={attempt}"
        )

        def started():
            pods = self.kube.get("pods", f"--selector={self._selector},{labels}")
            live = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            return next((pod for pod in live if pod["status"]["phase"] != "Pending"), None)

        return wait_until(started, f"rank {rank} of attempt {attempt} to start")

    def pod_name(self, rank, attempt=0):
        return self.pod(rank, attempt)["metadata"]["name"]

    def log(self, rank, attempt=0):
        return self.kube.log(self.pod_name(rank, attempt)).splitlines()

    def wait_for_line(self, line, rank, attempt=0):
        name = self.pod_name(rank, attempt)
        wait_until(lambda: line in self.kube.log(name).splitlines(), f"rank {rank} to print {line}")

    def shell(self, rank, script, attempt=0):
        return self.kube("exec", self.pod_name(rank, attempt), "--", "sh", "-c", script, check=False)

    def release(self, rank, attempt=0):
        self.shell(rank, "mkdir -p /konduktor/output; touch /konduktor/output/go", attempt)


class Job(Pods):
    def __init__(self, hook, kube, ref):
        super().__init__(kube)
        self._selector += f",jobset.sigs.k8s.io/jobset-name={ref.name}"
        self.hook = hook
        self.name = ref.name
        self.ref = ref

    def wait(self):
        return self.hook.wait(self.name, uid=self.ref.uid, timeout=180)

    def failure(self, kind=JobFailed):
        with pytest.raises(kind) as caught:
            self.wait()
        assert type(caught.value) is kind, caught.value
        return caught.value

    def status(self):
        return self.kube.get("jobsets", f"--field-selector=metadata.name={self.name}")[0].get("status", {})

    def attempt(self):
        """Return the number of the current attempt.

        A test cannot always predict it, because a race in Kubernetes's Job controller decides whether a
        suspension counts as a restart.
        """
        return self.status().get("restarts", 0)
