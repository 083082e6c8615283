"""Runs a real Airflow on loopback, with an API server, a DAG processor, a scheduler and triggerers."""

import json
import os
import re
import signal
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import httpx
import psutil

from sandbox import SandboxError, airflow_home
from sandbox.buckets import Buckets
from sandbox.layout import Layout
from sandbox.postgres import reserved_port, running_postgres
from sandbox.services import Service
from sandbox.waiting import wait_until
from tests.support.proxy import running_proxy

DAGS = Path(__file__).parents[1] / "dags"
ENDED = ("success", "failed", "skipped", "upstream_failed")


class Triggerer(Service):
    """Runs a triggerer. With `separate_folders`, it shares no logs or temporary files with the workers."""

    def __init__(self, home, name, variables, separate_folders):
        variables = variables | {
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "service_name.get",
            "PYTHONPATH": os.pathsep.join(
                filter(None, (str(DAGS), (os.environ | variables).get("PYTHONPATH")))
            ),
        }
        self.logs = home / (f"{name}-logs" if separate_folders else "logs")
        if separate_folders:
            (home / f"{name}-tmp").mkdir()
            own = {"AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(self.logs), "TMPDIR": str(home / f"{name}-tmp")}
            variables = variables | own
        super().__init__(home, name, variables, "triggerer", "--skip-serve-logs")


@contextmanager
def running_airflow(home, kubeconfig, two_triggerers=False, dags=DAGS, settings=(), fields=()):
    """Start an Airflow and yield it. Its connection `proxied` reaches the cluster through its own proxy.

    `fields` are added to that connection.
    """
    with ExitStack() as stack:
        port, database_port = (stack.enter_context(reserved_port()) for _ in range(2))
        database = stack.enter_context(running_postgres(home, database_port))
        proxy = stack.enter_context(running_proxy(kubeconfig))
        proxied = {"conn_type": "konduktor", "extra": {"kube_config_secret": proxy.config, **dict(fields)}}
        own = airflow_home.variables(home, dags, {"kube_config_path": str(kubeconfig)}) | {
            "AIRFLOW_CONN_PROXIED": json.dumps(proxied),
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": f"http://127.0.0.1:{port}",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "true",
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__PARALLELISM": "10",
            "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg2://{database.address}",
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
            "AIRFLOW__KONDUKTOR__INSTALLATION_ID": home.name,
            "AIRFLOW__SCHEDULER__TRIGGER_TIMEOUT_CHECK_INTERVAL": "1",
            **airflow_home.LONG_TIMEOUTS,  # Tests cause their own faults.
        }
        own |= airflow_home.with_a_bucket(Buckets.of(Layout()), {"kube_config_path": str(kubeconfig)})
        own.update(settings)
        airflow_home.migrate(own)
        scheduler = Service(home, "scheduler", own, "scheduler", "--skip-serve-logs")
        triggerers = [
            Triggerer(home, f"triggerer-{n}", own, two_triggerers) for n in range(1 + two_triggerers)
        ]
        others = [Service(home, name, own, name) for name in ("api-server", "dag-processor")]
        for service in (*others, scheduler, *triggerers):
            service.start()
            stack.callback(service.kill)
        client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        )

        def token():
            with suppress(httpx.TransportError):
                return client.get("/auth/token").json()["access_token"]

        # The server closes an idle connection after 5 s, and a request that reused it could race with that.
        client.headers["Connection"] = "close"
        client.headers["Authorization"] = "Bearer " + wait_until(
            token, "Airflow's API server", 400, every=0.5
        )
        # The workers' API builds its routes at its first request, which takes longer than a worker waits.
        client.get("/execution/health", timeout=400).raise_for_status()
        yield Airflow(home, client, database, proxy, scheduler, triggerers, stack.close)


class Airflow:
    def __init__(self, home, client, database, proxy, scheduler, triggerers, shut_down):
        self.shut_down = shut_down
        self.database = database
        self.home = home
        self.client = client
        self.proxy = proxy
        self.scheduler = scheduler
        self.triggerers = triggerers
        self._starting = threading.Lock()

    @property
    def environment(self):
        """Return the environment of Airflow's processes, for a command that uses the same database."""
        return airflow_home.environment(self.scheduler.variables)

    def workers(self, ti_id=""):
        """Return the processes that run tasks. Only processes that the tests started are searched."""
        return [process for process in self.scheduler.processes() if _runs(process, ti_id)]

    def runs_job(self, triggerer, job_id):
        """Return whether the triggerer's current process is the one that runs this Airflow job.

        A dead triggerer's job keeps its triggers for a while, and a triggerer that is still starting ignores
        SIGTERM.
        """
        own = "select 1 from job where id = %s and hostname = %s and start_date > %s"
        return triggerer.is_up and bool(self.database(own, job_id, triggerer.name, triggerer.started_at))

    def wait_for_triggerers(self):
        """Wait until every triggerer is running.

        A triggerer can take a minute to start, which matters to a test whose time limit runs from its start.
        """

        def all_up():
            jobs = self.database("select id from job")
            return all(any(self.runs_job(each, job_id) for (job_id,) in jobs) for each in self.triggerers)

        wait_until(all_up, "the triggerers to start", 300, every=0.5)

    def busy_triggerers(self):
        jobs = self.database("select distinct triggerer_id from trigger")
        return [each for each in self.triggerers if any(self.runs_job(each, job_id) for (job_id,) in jobs)]

    def expire_heartbeat(self, triggerer):
        """Age the heartbeat of a dead or frozen triggerer, so that a test need not wait for it to expire."""
        old = "update job set latest_heartbeat = now() - interval '1 hour' where hostname = %s"
        self.database(old, triggerer.name)

    def crash(self, triggerer):
        triggerer.kill()
        self.expire_heartbeat(triggerer)

    def freeze(self, triggerer):
        """Pause the triggerer with SIGSTOP while it has no open transaction.

        A transaction's locks would keep the other triggerer from taking over.
        """

        def frozen():
            triggerer.signal_all(signal.SIGSTOP)
            busy = "select 1 from pg_stat_activity where application_name = %s and state != 'idle'"
            return not self.database(busy, triggerer.name) or triggerer.signal_all(signal.SIGCONT)

        wait_until(frozen, "the triggerer to be between transactions")

    def api(self, method, path, body=None, **params):
        response = self.client.request(method, f"/api/v2{path}", json=body, params=params)
        assert response.is_success, response.text
        return response.content and response.json()

    def dag(self, dag_id):
        def parsed():
            return (found := self.client.get(f"/api/v2/dags/{dag_id}")).is_success and found.json()

        return wait_until(parsed, f"the DAG {dag_id}", 300, every=0.5)

    def set_paused(self, dag_id, paused):
        self.dag(dag_id)
        self.api("PATCH", f"/dags/{dag_id}", {"is_paused": paused})

    @contextmanager
    def watching(self, dag_id):
        """Unpause a DAG for the duration of the block, so that its asset watchers run.

        Airflow starts and stops a DAG's watchers only when it parses the file, so this also requests a parse.
        """

        def switch(paused):
            self.set_paused(dag_id, paused)
            self.api("PUT", f"/parseDagFile/{self.dag(dag_id)['file_token']}")

        switch(paused=False)
        try:
            yield
        finally:
            switch(paused=True)

    def start(self, dag_id, kube, run_id=None, **conf):
        self.dag(dag_id)
        run_id = run_id or f"manual__2026-01-01T00:00:00+00:00_{uuid.uuid4().hex[:8]}"
        body = {"dag_run_id": run_id, "logical_date": None, "conf": {"namespace": kube.namespace, **conf}}
        # Two requests at once can break SQLAlchemy's first inspection of the TaskInstance class, and the
        # server then answers 500.
        with self._starting:
            self.api("POST", f"/dags/{dag_id}/dagRuns", body)
        return Run(self, dag_id, run_id)


class Run:
    def __init__(self, airflow, dag_id, run_id):
        self.airflow = airflow
        self.dag_id = dag_id
        self.run_id = run_id

    def task(self, task_id="train", map_index=-1):
        return Task(self, task_id, map_index)

    def mark(self, state):
        self.airflow.api("PATCH", f"/dags/{self.dag_id}/dagRuns/{self.run_id}", {"state": state})

    @contextmanager
    def paused(self):
        """Pause the DAG for the duration of the block, so that none of its tasks is given to a worker."""
        self.airflow.set_paused(self.dag_id, True)
        try:
            yield
        finally:
            self.airflow.set_paused(self.dag_id, False)

    def delete(self):
        self.airflow.api("DELETE", f"/dags/{self.dag_id}/dagRuns/{self.run_id}")

    def wait(self):
        def ended():
            state = self.airflow.api("GET", f"/dags/{self.dag_id}/dagRuns/{self.run_id}")["state"]
            return state if state in ENDED else None

        return wait_until(ended, f"{self.dag_id} to end", 300, every=0.5)


class Task:
    def __init__(self, run, task_id, map_index):
        self.run = run
        self._api = run.airflow.api
        self._task_id = task_id
        self._map_index = map_index
        self._path = f"/dags/{run.dag_id}/dagRuns/{run.run_id}/taskInstances/{task_id}"
        self._own_path = self._path + (f"/{map_index}" if map_index >= 0 else "")

    def record(self):
        return self._api("GET", self._own_path)

    def wait_for(self, *states, attempt=1, seconds=300, every=0.5):
        def reached():
            record = self.record()
            if record["try_number"] < attempt:
                return None
            assert record["state"] in states or record["state"] not in ENDED, "\n".join(self.log(attempt))
            return record["state"] if record["state"] in states else None

        return wait_until(reached, f"{self._task_id} to be {states}", seconds, every=every)

    def wait(self, attempt=1, seconds=300, every=0.5):
        return self.wait_for(*ENDED, attempt=attempt, seconds=seconds, every=every)

    def xcoms(self):
        entries = self._api("GET", f"{self._path}/xcomEntries", map_index=self._map_index)["xcom_entries"]
        # Values are read as stored. With deserialize=true, the API would parse digits into a number.
        options = {"map_index": self._map_index}
        return {
            entry["key"]: self._api("GET", f"{self._path}/xcomEntries/{entry['key']}", **options)["value"]
            for entry in entries
            if not entry["key"].startswith("_link_")
        }

    def outlet_events(self):
        """Return the `extra` of each asset event that the task has emitted."""
        source = {"source_dag_id": self.run.dag_id, "source_run_id": self.run.run_id}
        events = self._api("GET", "/assets/events", **source, source_task_id=self._task_id)["asset_events"]
        return [event["extra"] for event in events]

    def links(self):
        return self._api("GET", f"{self._path}/links", map_index=self._map_index)["extra_links"]

    def entries(self, attempt=1, source="*"):
        """Return the time and the text of each message in a try's log.

        `source` selects the worker's file (""), the triggerers' files (".trigger.*") or both. When a record
        holds a burst of lines, each line counts as a message.
        """
        lines = [line for file in self.files(attempt, source) for line in file.read_bytes().splitlines(True)]
        return [
            (_time(entry), message)
            for entry in sorted((json.loads(line) for line in lines if line.endswith(b"\n")), key=_time)
            for message in (
                *(entry["event"].split("\n") if entry["event"].startswith("[rank ") else [entry["event"]]),
                *(f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail", ())),
            )
        ]

    def log(self, attempt=1, source="*"):
        return [message for _, message in self.entries(attempt, source)]

    def files(self, attempt=1, source="*"):
        run, index = self.run, f"map_index={self._map_index}" if self._map_index >= 0 else ""
        within = Path(f"dag_id={run.dag_id}", f"run_id={run.run_id}", f"task_id={self._task_id}", index)
        folders = (logs / within for logs in run.airflow.home.glob("*logs"))
        return [file for folder in folders for file in folder.glob(f"attempt={attempt}.log{source}")]

    def output(self, attempt=1, source="*"):
        return [line for line in self.log(attempt, source) if line.startswith("[rank ")]

    def triggerer(self, other_than=None):
        """Wait until a triggerer runs the task's trigger, and return that triggerer."""
        airflow = self.run.airflow
        others = [each for each in airflow.triggerers if each is not other_than]

        def holder():
            job_id = (self.record()["triggerer_job"] or {}).get("id")
            return next((each for each in others if airflow.runs_job(each, job_id)), None)

        return wait_until(holder, "a triggerer to take the task", 300, every=0.5)

    def mark(self, state):
        self._api("PATCH", self._own_path, {"new_state": state})

    def answer(self, option):
        """Wait until this task asks for approval, and choose the option."""
        self.wait_for("awaiting_input", "deferred")
        # Airflow 3.3 fails a task that resumes before the scheduler has heard that its worker exited.
        heard = f"Finished: dag_id={self.run.dag_id}, task_id={self._task_id}, run_id={self.run.run_id},"
        output = self.run.airflow.scheduler.output
        wait_until(lambda: heard in output.read_text(errors="replace"), "the worker's exit", 300, every=0.5)
        body = {"chosen_options": [option], "params_input": {}}
        self._api("PATCH", f"{self._path}/{self._map_index}/hitlDetails", body)

    def wait_for_line(self, start, attempt=1):
        def found():
            return next((line for line in self.log(attempt) if line.startswith(start)), None)

        try:
            return wait_until(found, f"{start!r} in the task's log", 240, every=0.5)
        except SandboxError as error:
            error.add_note("\n".join(line[:300] for line in self.log(attempt)[-40:]))
            raise

    def wait_for_a_trigger_to_start(self):
        """Wait until a trigger runs. A task that is ended before that has nothing left to stop its work."""
        self.wait_for_line(f"trigger {self.run.dag_id}/")

    def wait_for_a_trigger_to_end(self):
        """Wait until Airflow logs that a trigger of this run has completed.

        It logs that in the task's log or, if it has closed that log by then, in the triggerer's own.
        """

        def has_logged_it():
            outputs = (each.output.read_text(errors="replace") for each in self.run.airflow.triggerers)
            own = [line for output in outputs for line in output.splitlines() if self.run.run_id in line]
            return any("trigger completed" in line for line in (*own, *self.log()))

        wait_until(has_logged_it, "a trigger to end", 240, every=0.5)

    def error(self, attempt=1):
        self.wait_for_line("Task failed with exception", attempt)
        log = self.log(attempt, source="")
        return log[log.index("Task failed with exception") + 1]

    def clear(self):
        # Airflow never runs a task that is cleared just as the scheduler ends its run.
        if self.record()["state"] in ENDED:
            self.run.wait()
        body = {
            "dry_run": False,
            "only_failed": False,
            "dag_run_id": self.run.run_id,
            "task_ids": [self._task_id],
        }
        self._api("POST", f"/dags/{self.run.dag_id}/clearTaskInstances", body)

    def worker(self):
        [process] = self.run.airflow.workers(self.record()["id"])
        return process

    def kill_worker(self):
        self.worker().kill()

    @contextmanager
    def killed_after(self, kube, method):
        """Kill the worker during the request that follows its next successful write with `method`."""
        proxy, worker = self.run.airflow.proxy, self.worker()
        before = len(proxy.succeeded)

        def is_next(request):
            writes = (path for each, path in proxy.succeeded[before:] if each == method)
            return kube.namespace in request.path and any(kube.namespace in path for path in writes)

        proxy.hold = lambda request: "before" if is_next(request) else None
        yield
        wait_until(lambda: proxy.held, f"a request after the {method}")
        with suppress(psutil.NoSuchProcess):  # Airflow kills it too, 5 s after SIGTERM.
            worker.kill()


def _runs(process, ti_id):
    with suppress(psutil.Error):
        return re.match(f"airflow worker -- (?=[0-9a-f]{{8}}-){ti_id}", " ".join(process.cmdline()))


def _time(entry):
    return datetime.fromisoformat(entry["timestamp"]).timestamp()
