"""Runs a real Airflow on loopback, with an API server, a DAG processor, a scheduler and triggerers."""

import json
import os
import re
import signal
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from sandbox import airflow_home
from sandbox.buckets import Buckets
from sandbox.layout import Layout
from sandbox.postgres import reserved_port, running_postgres
from sandbox.services import Service
from sandbox.waiting import wait_until
from tests.support.airflow_runs import Run
from tests.support.proxy import running_proxy

DAGS = Path(__file__).parents[1] / "dags"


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


def _runs(process, ti_id):
    with suppress(psutil.Error):
        return re.match(f"airflow worker -- (?=[0-9a-f]{{8}}-){ti_id}", " ".join(process.cmdline()))
