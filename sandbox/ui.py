"""`make ui`: a whole Airflow with the example DAGs, on loopback. Each start has a new database."""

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
from sandbox.cache import progress, say
from sandbox.layout import PROJECT, Layout
from sandbox.postgres import reserved_port, running_postgres
from sandbox.services import Service
from sandbox.waiting import wait_until

USERS = ("admin", "viewer")
# `airflow standalone` would serve logs on every address. The API server reads the same folder.
COMMANDS = (
    ("api-server",),
    ("dag-processor",),
    ("scheduler", "--skip-serve-logs"),
    ("triggerer", "--skip-serve-logs"),
)


def serve(layout: Layout, port: int) -> None:
    """Until Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        home = stack.enter_context(_fresh(layout.home / "ui"))
        try:
            port = stack.enter_context(reserved_port(port))
        except OSError as error:
            raise SandboxError(
                f"The port {port} cannot be used: {error.strerror}. Name another: make ui PORT=8081"
            ) from None
        stack.enter_context(lifecycle.running(layout))
        lifecycle.add(layout, "s3")
        database = stack.enter_context(running_postgres(home, stack.enter_context(reserved_port())))
        url, password = f"http://127.0.0.1:{port}", secrets.token_hex(8)
        (home / "passwords.json").write_text(json.dumps(dict.fromkeys(USERS, password)))
        cluster = {"kube_config_path": str(layout.kubeconfig)}
        own = airflow_home.variables(home, PROJECT / "example_dags", cluster)
        own |= airflow_home.with_a_bucket(Buckets.of(layout), cluster) | airflow_home.offline(
            layout.kubeconfig
        )
        # In the database, where the UI can show and change them.
        connections = {
            name: json.loads(own.pop(name)) for name in list(own) if name.startswith("AIRFLOW_CONN_")
        }
        own |= {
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
            **airflow_home.PATIENT,
        }
        airflow_home.migrate(own)
        services = [Service(home, command[0], own, *command) for command in COMMANDS]
        for service in services:
            service.start()
            stack.callback(service.kill)
        with progress("Starting Airflow"), httpx.Client(base_url=url, timeout=400, trust_env=False) as client:
            _set_up(client, services, password, connections)
        say(f"Open {url} and log in as admin, or as viewer, with the password {password}")
        say("Ctrl-C stops it all.")
        with suppress(KeyboardInterrupt):
            while _all_up(services):
                time.sleep(1)


@contextmanager
def _fresh(home: Path) -> Iterator[Path]:
    home.parent.mkdir(exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SandboxError("`make ui` is already running in this checkout.") from None
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(0o700)
        yield home


def _all_up(services: list[Service]) -> bool:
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
    def token() -> str | None:
        with suppress(httpx.TransportError):
            login = {"username": "admin", "password": password}
            return str(client.post("/auth/token", json=login).raise_for_status().json()["access_token"])
        return None

    client.headers["Connection"] = "close"
    access = wait_until(lambda: _all_up(services) and token(), "Airflow's API server", 400, every=0.5)
    # The workers' API builds its routes at its first request, which takes longer than a worker waits.
    client.get("/execution/health").raise_for_status()
    client.headers["Authorization"] = f"Bearer {access}"
    for name, fields in connections.items():
        own = {
            "connection_id": name.removeprefix("AIRFLOW_CONN_").lower(),
            "extra": json.dumps(fields["extra"]),
        }
        client.post("/api/v2/connections", json={**fields, **own}).raise_for_status()
    wait_until(
        lambda: _all_up(services) and client.get("/api/v2/dags/first_job").is_success,
        "the DAGs",
        400,
        every=0.5,
    )
