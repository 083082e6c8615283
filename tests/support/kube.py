"""The sandbox as kubectl sees it, so that no test checks our client with itself."""

import json
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import yaml

from sandbox import programs
from sandbox.waiting import wait_until


class Kube:
    def __init__(self, kubeconfig, namespace="default"):
        self.kubeconfig = kubeconfig
        self.namespace = namespace
        cache = kubeconfig.parent / "kubectl-cache"
        self._kubectl = [
            programs.kubernetes() / "bin/kubectl",
            f"--kubeconfig={kubeconfig}",
            f"--cache-dir={cache}",
        ]

    def __call__(self, *arguments, stdin=None, check=True):
        command = [*self._kubectl, f"--namespace={self.namespace}", *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")
        assert not (check and done.returncode), f"kubectl {arguments}: {done.stderr}"
        return done.stdout

    def get(self, kinds, *arguments):
        return json.loads(self("get", kinds, "--output=json", *arguments))["items"]

    def names(self, kinds):
        return sorted(item["metadata"]["name"] for item in self.get(kinds))

    def create(self, item, *arguments):
        return json.loads(
            self("create", "--validate=false", "-ojson", "-f-", *arguments, stdin=json.dumps(item))
        )

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction"
        self("create", "--raw", path, "-f-", stdin=json.dumps(eviction))

    def config(self):
        return yaml.safe_load(self.kubeconfig.read_text())

    def wait_until_empty(self):
        wait_until(lambda: not self.names("jobsets,pods,secrets,services"), "the job's objects to go")

    def each_in_its_own(self, scenario, cases):
        """Run `scenario(kube, case)` for all cases at once, since Airflow's own delays are most of each."""

        def run(case):
            with self.fresh_namespace() as kube:
                try:
                    scenario(kube, case)
                except Exception as error:
                    error.add_note(f"The case: {case}")
                    raise

        with ThreadPoolExecutor(len(cases)) as pool:
            list(pool.map(run, cases))

    def patch(self, kind, name, patch, *arguments):
        self("patch", kind, name, "--type=merge", f"--patch={json.dumps(patch)}", *arguments)

    @contextmanager
    def history(self, kind):
        """A list that, after the block, holds every change to the objects of that kind."""
        events = []
        watch = ("get", kind, "--watch", "--output-watch-events", "--output=json")
        with tempfile.TemporaryFile("w+") as file:
            with subprocess.Popen(
                [*self._kubectl, f"--namespace={self.namespace}", *watch], stdout=file
            ) as process:
                try:
                    yield events
                    assert process.poll() is None, "The watch ended early."
                finally:
                    process.terminate()
            file.seek(0)
            events += [json.loads(line) for line in file if line.endswith("\n")]

    @contextmanager
    def pinned(self, pod):
        """A finalizer keeps the pod, and so its last status, after its containers have ended."""
        pin = [{"op": "add", "path": "/metadata/finalizers/-", "value": "test.invalid/pin"}]
        self("patch", "pod", pod, "--type=json", f"--patch={json.dumps(pin)}")
        try:
            yield
        finally:
            self.patch("pod", pod, {"metadata": {"finalizers": None}})

    @contextmanager
    def fresh_namespace(self):
        kube = Kube(self.kubeconfig, f"test-{uuid.uuid4().hex[:8]}")
        self("create", "namespace", kube.namespace)
        wait_until(lambda: kube.names("serviceaccounts"), "the namespace's service account")
        try:
            yield kube
        finally:
            # Pods first and at once, so that the next test finds their CPUs and GPUs free.
            kube("delete", "jobsets", "--all", "--wait=false")
            kube("delete", "pods", "--all", "--grace-period=1", "--wait=false")
            self("delete", "namespace", kube.namespace, "--wait=false")
