"""Run a complete Airflow with the example DAGs on loopback, for `make ui`.

Each start has a new database.
"""

import fcntl
import json
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from sandbox import SandboxError, airflow_home, lifecycle
from sandbox.buckets import Buckets
from sandbox.cache import log, progress
from sandbox.layout import PROJECT, Layout
from sandbox.postgres import reserved_port, running_postgres
from sandbox.services import Service
from sandbox.waiting import wait_until

USERS = ("admin", "viewer")
# `airflow standalone` would serve logs on every address. No log server is needed, because the API server
# reads the logs from the same folder.
COMMANDS = (
    ("api-server",),
    ("dag-processor",),
    ("scheduler", "--skip-serve-logs"),
    ("triggerer", "--skip-serve-logs"),
)


def serve(layout: Layout, port: int) -> None:
    """Run the sandbox and Airflow until Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        home = stack.enter_context(_empty_home(layout.home / "ui"))
        try:
            port = stack.enter_context(reserved_port(port))
        except OSError as error:
            raise SandboxError(
                f"The port {port} cannot be used: {error.strerror}. Name another: make ui PORT=8081"
            ) from None
        stack.enter_context(lifecycle.running(layout))
        lifecycle.add(layout, "s3")
        database = stack.enter_context(running_postgres(home, stack.enter_context(reserved_port())))
        url = f"http://127.0.0.1:{port}"
        password = secrets.token_hex(8)
        (home / "passwords.json").write_text(json.dumps(dict.fromkeys(USERS, password)))
        cluster = {"kube_config_path": str(layout.kubeconfig)}
        env = airflow_home.variables(home, PROJECT / "example_dags", cluster)
        env |= airflow_home.with_a_bucket(Buckets.of(layout), cluster)
        env |= airflow_home.offline(layout.kubeconfig)
        # The connections move from the environment to the database, where the UI can show and edit them.
        connections = {
            name: json.loads(env.pop(name)) for name in list(env) if name.startswith("AIRFLOW_CONN_")
        }
        env |= {
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": url,
            "AIRFLOW__CORE__PARALLELISM": "6",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(f"{user}:{user}" for user in USERS),
            "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "60",
            "AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL": "30",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg2://{database.address}",
            "AIRFLOW__KONDUKTOR__INSTALLATION_ID": "sandbox-ui",
            **airflow_home.LONG_TIMEOUTS,
        }
        airflow_home.migrate(env)
        services = [Service(home, command[0], env, *command) for command in COMMANDS]
        for service in services:
            service.start()
            stack.callback(service.kill)
        with progress("Starting Airflow"), httpx.Client(base_url=url, timeout=400, trust_env=False) as client:
            _set_up(client, services, password, connections)
        log(f"Open {url} and log in as admin, or as viewer, with the password {password}")
        log("Ctrl-C stops it all.")
        with suppress(KeyboardInterrupt):
            while _check_running(services):
                time.sleep(1)


@contextmanager
def _empty_home(home: Path) -> Iterator[Path]:
    """Lock and empty Airflow's home folder, or raise if another `make ui` is using it."""
    home.parent.mkdir(exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SandboxError("`make ui` is already running in this checkout.") from None
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(0o700)
        yield home


def _check_running(services: list[Service]) -> bool:
    """Return True if every service is running, and raise otherwise."""
    for service in services:
        if not service.is_up:
            raise SandboxError(f"Airflow's {service.name} has stopped. Its log is {service.output}.")
    return True


def _set_up(
    client: httpx.Client,
    services: list[Service],
    password: str,
    connections: Mapping[str, Mapping[str, object]],
) -> None:
    """Wait for the API server, create the connections, and wait until the DAGs are parsed."""

    def try_login() -> str | None:
        with suppress(httpx.TransportError):
            login = {"username": "admin", "password": password}
            return str(client.post("/auth/token", json=login).raise_for_status().json()["access_token"])
        return None

    client.headers["Connection"] = "close"
    access_token = wait_until(
        lambda: _check_running(services) and try_login(), "Airflow's API server", 400, every=0.5
    )
    # The workers' API builds its routes at its first request, which takes longer than a worker waits.
    client.get("/execution/health").raise_for_status()
    client.headers["Authorization"] = f"Bearer {access_token}"
    for name, fields in connections.items():
        overrides = {
            "connection_id": name.removeprefix("AIRFLOW_CONN_").lower(),
            "extra": json.dumps(fields["extra"]),
        }
        client.post("/api/v2/connections", json={**fields, **overrides}).raise_for_status()
    wait_until(
        lambda: _check_running(services) and client.get("/api/v2/dags/first_job").is_success,
        "the DAGs",
        400,
        every=0.5,
    )
