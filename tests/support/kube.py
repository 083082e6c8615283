"""Accesses the sandbox with kubectl and plain HTTP, so that no test checks our client with itself."""

import base64
import functools
import json
import ssl
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import yaml

from sandbox import programs
from sandbox.waiting import wait_until
from tests.support.accounts import Account

# Tests poll for these kinds, so they are read over HTTP. Each call of kubectl costs 0.1 s of CPU time.
ROOTS = {
    "jobsets": "/apis/jobset.x-k8s.io/v1alpha2",
    "jobs": "/apis/batch/v1",
    "horizontalpodautoscalers": "/apis/autoscaling/v2",
    **dict.fromkeys(("deployments", "replicasets"), "/apis/apps/v1"),
    "poddisruptionbudgets": "/apis/policy/v1",
    "ingresses": "/apis/networking.k8s.io/v1",
    "httproutes": "/apis/gateway.networking.k8s.io/v1",
    "scaledobjects": "/apis/keda.sh/v1alpha1",
    "configmaps": "/api/v1",
    "workloads": "/apis/kueue.x-k8s.io/v1beta2",
    **dict.fromkeys(
        ("persistentvolumeclaims", "events", "pods", "secrets", "services", "serviceaccounts"), "/api/v1"
    ),
}
SELECTORS = {"--selector": "labelSelector", "--field-selector": "fieldSelector"}


@functools.cache
def _client(config):
    cluster, user = (yaml.safe_load(config)[f"{part}s"][0][part] for part in ("cluster", "user"))
    tls = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key"))
        file.flush()
        tls.load_cert_chain(file.name)
    return httpx.Client(base_url=cluster["server"], verify=tls, trust_env=False, timeout=90)


@functools.cache
def _airflows_account(kubeconfig, _config):
    """Return the service account that the provider uses in tests.

    It may list nodes, because a job has no other way to learn that the sandbox's node has no GPU label.
    """
    return Account(Kube(kubeconfig), "airflow", "jobs", "cluster-placement")


class Kube:
    """Acts as the cluster's admin. The provider gets `account`, which has only the shipped roles."""

    def __init__(self, kubeconfig, namespace="default"):
        self.kubeconfig = kubeconfig
        self.namespace = namespace
        cache = kubeconfig.parent / "kubectl-cache"
        self._kubectl = [
            programs.kubernetes() / "bin/kubectl",
            f"--kubeconfig={kubeconfig}",
            f"--cache-dir={cache}",
        ]

    @property
    def account(self):
        return _airflows_account(self.kubeconfig, self.kubeconfig.read_text())

    def __call__(self, *arguments, stdin=None, check=True):
        command = [*self._kubectl, f"--namespace={self.namespace}", *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")
        assert not (check and done.returncode), f"kubectl {arguments}: {done.stderr}"
        return done.stdout

    def request(self, method, kind, name="", body=None, **params):
        path = f"{ROOTS[kind]}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")
        response = _client(self.kubeconfig.read_text()).request(method, path, json=body, params=params)
        assert response.is_success, response.text
        return response

    def get(self, kinds, *arguments):
        if not ROOTS.keys() >= set(kinds.split(",")):
            return json.loads(self("get", kinds, "--output=json", *arguments))["items"]
        params = {SELECTORS[flag]: value for flag, value in (each.split("=", 1) for each in arguments)}
        return [
            item for kind in kinds.split(",") for item in self.request("GET", kind, **params).json()["items"]
        ]

    def log(self, pod):
        return self.request("GET", "pods", f"{pod}/log").text

    def names(self, kinds):
        return sorted(item["metadata"]["name"] for item in self.get(kinds))

    def create(self, item, *arguments):
        return json.loads(
            self("create", "--validate=false", "-ojson", "-f-", *arguments, stdin=json.dumps(item))
        )

    def post(self, path, item, may_exist=False, **params):
        """Create an object over HTTP, at a tenth of the cost of `create`."""
        response = _client(self.kubeconfig.read_text()).post(path, json=item, params=params)
        assert response.is_success or (may_exist and response.status_code == 409), response.text
        return response.json()

    def patch_status(self, kind, name, status):
        path = f"{ROOTS[kind]}/namespaces/{self.namespace}/{kind}/{name}/status"
        response = _client(self.kubeconfig.read_text()).patch(
            path, json={"status": status}, headers={"Content-Type": "application/merge-patch+json"}
        )
        assert response.is_success, response.text

    def get_all(self, path):
        return _client(self.kubeconfig.read_text()).get(path).raise_for_status().json()["items"]

    def delete(self, path):
        _client(self.kubeconfig.read_text()).delete(path).raise_for_status()

    def accepts(self, item):
        """Check in a dry run that the API server accepts every field of the object. Nothing is created."""
        kind = f"{item['kind'].lower()}s"
        item = item | {"metadata": item["metadata"] | {"namespace": self.namespace}}
        return (
            self.request("POST", kind, body=item, dryRun="All", fieldValidation="Strict").status_code == 201
        )

    def evict(self, pod, may_be_gone=False):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction"
        self("create", "--raw", path, "-f-", stdin=json.dumps(eviction), check=not may_be_gone)

    def config(self):
        return yaml.safe_load(self.kubeconfig.read_text())

    def config_as(self, user):
        """Return the text of a kubeconfig with the given `user` entry."""
        config = self.config()
        config["users"][0]["user"] = user
        return json.dumps(config)

    def wait_until_empty(self):
        wait_until(lambda: not self.names("jobsets,pods,secrets,services"), "the job's objects to go")

    def run_in_namespaces(self, scenario, cases):
        """Run `scenario(kube, case)` for all cases at once, each in its own namespace.

        They run in parallel because each spends most of its time on Airflow's own delays.
        """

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
        """Yield a list that, after the block, holds every watch event for the objects of that kind."""
        events = []
        # By default the API server ends a watch after 30 to 60 minutes, and the soak test takes longer.
        watch = "get", f"--raw={ROOTS[kind]}/namespaces/{self.namespace}/{kind}?watch=1&timeoutSeconds=86400"
        with tempfile.TemporaryFile("w+") as file:
            with subprocess.Popen([*self._kubectl, *watch], stdout=file) as process:
                try:
                    yield events
                    assert process.poll() is None, "The watch ended early."
                finally:
                    process.terminate()
            file.seek(0)
            events += [json.loads(line) for line in file if line.endswith("\n")]

    @contextmanager
    def pinned(self, pod):
        """Add a finalizer, so that the pod and its last status remain after its containers have ended."""
        pin = [{"op": "add", "path": "/metadata/finalizers/-", "value": "test.invalid/pin"}]
        self("patch", "pod", pod, "--type=json", f"--patch={json.dumps(pin)}")
        try:
            yield
        finally:
            self.patch("pod", pod, {"metadata": {"finalizers": None}})

    @contextmanager
    def fresh_namespace(self, collected=False, name=None):
        """Yield a `Kube` for a new namespace, and delete its jobs, servers and pods afterwards.

        The namespace itself stays, because deleting it costs the API server more than most tests do.
        """
        kube = Kube(self.kubeconfig, name or f"test-{uuid.uuid4().hex[:8]}")
        # The log store's collector skips a namespace with this label.
        labels = {} if collected else {"logs": "none"}
        self.post("/api/v1/namespaces", {"metadata": {"name": kube.namespace, "labels": labels}})
        self.account.grant(kube.namespace, "jobs", "serving")
        wait_until(lambda: kube.names("serviceaccounts"), "the namespace's service account")
        try:
            yield kube
        finally:
            # The kubelet does not shorten a grace period that has begun.
            for pod in kube.get("pods", "--field-selector=status.phase=Running"):
                if pod["metadata"].get("deletionGracePeriodSeconds", 0) > 1:
                    kube("exec", pod["metadata"]["name"], "--", "sh", "-c", "kill -9 -1", check=False)
            kube.request("DELETE", "deployments")
            kube.request("DELETE", "pods", gracePeriodSeconds=1)
            kube.request("DELETE", "jobsets")
