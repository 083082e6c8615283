"""A real Airflow on loopback: API server, DAG processor, scheduler and triggerer."""

import json
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from sandbox import airflow_home
from sandbox.waiting import wait_until

DAGS = Path(__file__).parents[1] / "dags"
SERVICES = (
    ["api-server"],
    ["dag-processor"],
    ["scheduler", "--skip-serve-logs"],
    ["triggerer", "--skip-serve-logs"],
)
# In a process namespace of its own, nothing that a service starts can outlive the tests.
CONFINED = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
ENDED = ("success", "failed", "skipped", "upstream_failed")


@contextmanager
def running_airflow(home, kubeconfig):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    own = airflow_home.variables(home, DAGS, {"kube_config_path": str(kubeconfig)}) | {
        "AIRFLOW__API__PORT": str(port),
        "AIRFLOW__API__BASE_URL": f"http://127.0.0.1:{port}",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "true",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
        "AIRFLOW__CORE__PARALLELISM": "8",
        "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
        "AIRFLOW__SCHEDULER__TRIGGER_TIMEOUT_CHECK_INTERVAL": "1",
    }
    airflow_home.migrate(own)
    with ExitStack() as stack:
        processes = []
        for service in SERVICES:
            log = stack.enter_context((home / f"{service[0]}.out").open("w"))
            command = [*CONFINED, airflow_home.BIN / "airflow", *service]
            process = subprocess.Popen(command, env=airflow_home.environment(own), stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        )

        def token():
            with suppress(httpx.TransportError):
                return client.get("/auth/token").json()["access_token"]

        client.headers["Authorization"] = "Bearer " + wait_until(
            token, "Airflow's API server", 240, every=0.5
        )
        yield Airflow(home, client, processes)


class Airflow:
    def __init__(self, home, client, processes):
        self.home = home
        self.client = client
        self.processes = processes

    def api(self, method, path, body=None, **params):
        response = self.client.request(method, f"/api/v2{path}", json=body, params=params)
        assert response.is_success, response.text
        return response.json()

    def start(self, dag_id, kube, run_id=None, **conf):
        wait_until(
            lambda: self.client.get(f"/api/v2/dags/{dag_id}").is_success, f"the DAG {dag_id}", every=0.5
        )
        run_id = run_id or f"manual__2026-01-01T00:00:00+00:00_{uuid.uuid4().hex[:8]}"
        body = {"dag_run_id": run_id, "logical_date": None, "conf": {"namespace": kube.namespace, **conf}}
        self.api("POST", f"/dags/{dag_id}/dagRuns", body)
        return Run(self, dag_id, run_id)


class Run:
    def __init__(self, airflow, dag_id, run_id):
        self.airflow = airflow
        self.dag_id = dag_id
        self.run_id = run_id

    def task(self, task_id="train", map_index=-1):
        return Task(self, task_id, map_index)

    def wait(self):
        def ended():
            state = self.airflow.api("GET", f"/dags/{self.dag_id}/dagRuns/{self.run_id}")["state"]
            return state if state in ENDED else None

        return wait_until(ended, f"{self.dag_id} to end", 300, every=0.5)


class Task:
    def __init__(self, run, task_id, map_index):
        self._run = run
        self._api = run.airflow.api
        self._task_id = task_id
        self._map_index = map_index
        self._path = f"/dags/{run.dag_id}/dagRuns/{run.run_id}/taskInstances/{task_id}"

    def record(self):
        return self._api("GET", self._path + (f"/{self._map_index}" if self._map_index >= 0 else ""))

    def wait_for(self, *states, attempt=1):
        def reached():
            record = self.record()
            if record["try_number"] < attempt:
                return None
            assert record["state"] in states or record["state"] not in ENDED, "\n".join(self.log(attempt))
            return record["state"] if record["state"] in states else None

        return wait_until(reached, f"{self._task_id} to be {states}", 300, every=0.5)

    def wait(self, attempt=1):
        return self.wait_for(*ENDED, attempt=attempt)

    def xcoms(self):
        entries = self._api("GET", f"{self._path}/xcomEntries", map_index=self._map_index)["xcom_entries"]
        # As stored. With deserialize=true, the API would parse a string of digits into a number.
        options = {"map_index": self._map_index}
        return {
            entry["key"]: self._api("GET", f"{self._path}/xcomEntries/{entry['key']}", **options)["value"]
            for entry in entries
        }

    def log(self, attempt=1, source="*"):
        """The messages of the worker's file ("") and of the triggerer's (".trigger.*")."""
        folder = self._run.airflow.home / "logs" / f"dag_id={self._run.dag_id}" / f"run_id={self._run.run_id}"
        folder = (
            folder
            / f"task_id={self._task_id}"
            / (f"map_index={self._map_index}" if self._map_index >= 0 else "")
        )
        lines = [line for file in folder.glob(f"attempt={attempt}.log{source}") for line in file.open("rb")]
        messages = []
        for entry in sorted((json.loads(line) for line in lines if line.endswith(b"\n")), key=_time):
            messages.append(entry["event"])
            messages += [
                f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail", ())
            ]
        return messages

    def wait_for_line(self, start, attempt=1):
        def found():
            return next((line for line in self.log(attempt) if line.startswith(start)), None)

        return wait_until(found, f"{start!r} in the task's log", 300, every=0.5)

    def error(self, attempt=1):
        self.wait_for_line("Task failed with exception", attempt)
        log = self.log(attempt, source="")
        return log[log.index("Task failed with exception") + 1]

    def clear(self):
        body = {
            "dry_run": False,
            "only_failed": False,
            "dag_run_id": self._run.run_id,
            "task_ids": [self._task_id],
        }
        self._api("POST", f"/dags/{self._run.dag_id}/clearTaskInstances", body)

    def kill_worker(self):
        """SIGKILL for the process that runs this task, found among those that the tests started."""
        wanted = self.record()["id"]
        family = [
            child
            for process in self._run.airflow.processes
            for child in psutil.Process(process.pid).children(True)
        ]
        [worker] = [process for process in family if _runs(process, wanted) and not process.children()]
        worker.kill()


def _runs(process, ti_id):
    with suppress(psutil.Error):
        return ti_id in " ".join(process.cmdline())


def _time(entry):
    return entry["timestamp"]
