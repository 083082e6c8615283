"""Provides specs of servers, and runs the serve operator in the test's process as a worker would."""

import threading
import uuid
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from airflow.sdk import DAG

from airflow_provider_konduktor import (
    DeploymentSensor,
    KonduktorHook,
    KonduktorPromoteOperator,
    KonduktorRollbackOperator,
    KonduktorServeDeleteOperator,
    KonduktorServeOperator,
    RolloutFailed,
)
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, task

SERVE = 'mkdir -p /tmp/www; echo "$VERSION" >/tmp/www/index.html; exec busybox httpd -f -p 8000 -h /tmp/www'
CRASH = "echo 'no such model'; exit 3"
HELD = f"echo loading; {HOLD}; {SERVE}"
# The server runs until the test creates /dev/shm/crash, and from then on crashes at each start.
FRAGILE = f"({SERVE}) & until [ -e /dev/shm/crash ]; do sleep 0.1; done; echo 'weights are corrupt'; exit 7"
# A pod that requests this many CPUs fits on no node.
TOO_MANY_CPUS = "4000+"
BETTER = {"only_if_better": {"accuracy": "higher"}}


def server(run=SERVE, serving=None, **keys):
    return task(run, **{"name": "web", "serving": {"drain_seconds": 0} | (serving or {})} | keys)


def manifest(version, name="web", port=8000):
    """Return a Deployment manifest as a user would write it."""
    container = {
        "name": "theirs",
        "image": "busybox:1.37",
        "command": ["sh", "-c", SERVE],
        "env": [{"name": "VERSION", "value": version}],
        "readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1},
    }
    pod = {"containers": [container], "terminationGracePeriodSeconds": 1}
    spec = {
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def service(name="web", app="web"):
    spec = {"selector": {"app": app}, "ports": [{"port": 80, "targetPort": 8000}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


class Store(dict):
    def set(self, key, value, retention=None):
        self[key] = value


class Task:
    """Simulates one task instance. Each call of `run` is a try."""

    kind = KonduktorServeOperator

    def __init__(self, conn_id, spec, dag_id="retrain", retries=0, **arguments):
        self.arguments = {"konduktor_conn_id": conn_id, "deferrable": False} | self.defaults(spec) | arguments
        self.upstream = None
        self.dag_run = SimpleNamespace(run_after=datetime.now(UTC))
        self.log, self.xcoms = [], {}
        ids = {"dag_id": dag_id, "task_id": "serve", "run_id": uuid.uuid4().hex, "map_index": -1, "id": 1}
        self.ti = SimpleNamespace(**ids, try_number=0, max_tries=retries, xcom_push=self.xcoms.__setitem__)
        self.store = Store()

    def defaults(self, spec):
        # Most tests are not about the watch, which would add a minute to each rollout.
        return {"spec": spec} | ({"watch_seconds": 0} if self.kind is KonduktorServeOperator else {})

    def then(self, kind, **arguments):
        """Return a task of that kind that is downstream of this one, in the same DAG run."""
        task = kind(self.arguments["konduktor_conn_id"], dag_id=self.ti.dag_id, **arguments)
        task.ti.run_id, task.upstream = self.ti.run_id, self
        return task

    def run(self):
        self.ti.try_number += 1

        def write(text, *values):
            self.log.append(text % values)

        class Logged(self.kind):
            log = Mock(info=write, warning=write, error=write)

        self.operator = self.build(Logged)
        context = {"ti": self.ti, "task": self.operator, "task_state_store": self.store}
        return self.operator.execute(context | {"dag_run": self.dag_run})

    def build(self, kind):
        return kind(task_id="serve", **self.arguments)

    def start(self):
        future = Future()

        def run():
            try:
                future.set_result(self.run())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    def failure(self):
        with pytest.raises(RolloutFailed) as caught:
            self.run()
        return caught.value

    def wait_for_line(self, part):
        return wait_until(
            lambda: next((each for each in self.log if part in each), None), f"{part!r} in {self.log}"
        )


class ReleaseTask(Task):
    def __init__(self, conn_id, dag_id="operations", is_teardown=False, **arguments):
        super().__init__(conn_id, None, dag_id, **arguments)
        self.is_teardown = is_teardown

    def build(self, kind):
        dag = DAG(self.ti.dag_id)
        operator = kind(task_id="release", dag=dag, **self.arguments)
        if self.upstream:
            KonduktorServeOperator(task_id="serve", dag=dag, **self.upstream.arguments) >> operator
        return operator.as_teardown() if self.is_teardown else operator


class Promote(ReleaseTask):
    kind = KonduktorPromoteOperator

    def defaults(self, spec):
        return {"name": "web", "watch_seconds": 0}


class Rollback(ReleaseTask):
    kind = KonduktorRollbackOperator

    def defaults(self, spec):
        return {"name": "web"}


class Site:
    """Deploys and inspects servers in the test's namespace, through a connection to it."""

    def __init__(self, kube, conn_id):
        self.kube = kube
        self.conn_id = conn_id
        self.hook = KonduktorHook(conn_id)

    def task(self, version, run=SERVE, serving=None, keys=None, **arguments):
        spec = server(run, serving, **keys or {})
        return Task(self.conn_id, spec, envs={"VERSION": version}, **arguments)

    def deploy(self, *given, **arguments):
        return self.task(*given, **arguments).run()

    def deployment(self):
        [found] = self.kube.get("deployments")
        return found

    def pods(self):
        return [
            each
            for each in self.kube.get("pods")
            if "deletionTimestamp" not in each["metadata"]
            and "pod-template-hash" in each["metadata"].get("labels", {})
        ]

    def pod_names(self):
        return sorted(each["metadata"]["name"] for each in self.pods())

    def pods_of(self, version):
        """Return the names of the ready pods that serve that version."""
        return sorted(
            pod["metadata"]["name"]
            for pod in self.pods()
            if {"name": "VERSION", "value": version} in pod["spec"]["containers"][0]["env"]
            and any(each["ready"] for each in pod["status"].get("containerStatuses", ()))
        )

    def history(self):
        return [(each.revision, each.state) for each in self.hook.list_versions("web")]

    def roll_back(self, **arguments):
        return Rollback(self.conn_id, **arguments).run()

    def versions(self):
        """Return the generation or the resourceVersion of each object, so that a test can detect a write."""
        kinds = ("deployments", "secrets", "services", "horizontalpodautoscalers")
        found = ((kind, each["metadata"]) for kind in kinds for each in self.kube.get(kind))
        return {
            (kind, about["name"]): about.get("generation", about["resourceVersion"]) for kind, about in found
        }

    def shell(self, pod, script):
        return self.kube("exec", pod, "--", "sh", "-c", script, check=False).strip()

    def release(self):
        """Let the pod that is blocked in the `HELD` script continue."""

        def held():
            running = (each for each in self.pods() if each["status"]["phase"] == "Running")
            return next(
                (each for each in running if not each["status"]["containerStatuses"][0]["ready"]), None
            )

        self.shell(wait_until(held, "a pod that loads")["metadata"]["name"], "touch /konduktor/output/go")

    def sense(self, **arguments):
        self.sensed = []

        class Logged(DeploymentSensor):
            log = Mock(info=lambda text, *values: self.sensed.append(text % values))

        sensor = Logged(task_id="wait", name="web", konduktor_conn_id=self.conn_id, **arguments)
        task = Task(None, None)
        return sensor.poke({"ti": task.ti, "task": sensor, "task_state_store": task.store})

    def delete(self, name="web"):
        KonduktorServeDeleteOperator(task_id="delete", name=name, konduktor_conn_id=self.conn_id).execute({})

    def answers(self, url, count=30):
        """Return the distinct answers to `count` requests to `url`."""
        loop = f"for i in $(busybox seq {count}); do busybox wget -qO- {url} || echo FAILED; done"
        return set(self.shell(self.pod_names()[-1], loop).splitlines())

    def wait_for_answer(self, text, url="http://127.0.0.1:8000"):
        """Wait until a request to `url` returns `text` in every pod that is not being deleted."""

        def answers():
            return {self.shell(name, f"busybox wget -qO- {url}") for name in self.pod_names()}

        wait_until(lambda: answers() == {text}, f"the answer {text}", every=0.5)

    @contextmanager
    def client(self, url):
        """Yield a list that, after the block, holds the answer to each request that a client pod sent."""
        loop = f"while :; do busybox timeout 30 busybox wget -qO- {url} || echo FAILED; sleep 0.05; done"
        container = {
            "name": "main",
            "image": "busybox:1.37",
            "command": ["sh", "-c", f"until busybox wget -qO- {url} 2>/dev/null; do sleep 0.2; done; {loop}"],
        }
        pod = {
            "metadata": {"name": "client"},
            "spec": {"containers": [container], "terminationGracePeriodSeconds": 1},
        }
        self.kube.request("POST", "pods", body=pod)
        wait_until(
            lambda: (
                self.kube.request("GET", "pods", "client").json()["status"]["phase"] == "Running"
                and self.kube.log("client")
            ),
            "the client",
        )
        answers = []
        yield answers
        answers += self.kube.log("client").splitlines()
