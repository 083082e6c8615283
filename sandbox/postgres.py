"""Run PostgreSQL on loopback for Airflow, since SQLite's single lock fails concurrent requests."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg2

from sandbox import conda
from sandbox.cache import run
from sandbox.waiting import wait_until

# PostgreSQL refuses to run as root. In a user namespace with this mapping, it sees itself as `nobody`.
AS_NOBODY = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]
# This prefix gives a command its own PID namespace, so that nothing it starts can outlive this process.
CONFINED = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


@contextmanager
def reserved_port(port: int = 0) -> Iterator[int]:
    """Reserve `port`, or any free port, for the duration of the block.

    The socket is bound but not listening. A server can still bind the port by number, but the kernel does not
    hand it out as a free port.
    """
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", port))
        yield sock.getsockname()[1]


class Database:
    """A callable that runs SQL on Airflow's database, and returns the rows if there are any."""

    def __init__(self, port: int) -> None:
        self.address = f"airflow@127.0.0.1:{port}/postgres"

    def __call__(self, statement: str, *values: object) -> Any:
        with closing(psycopg2.connect(f"postgresql://{self.address}")) as connection, connection:
            cursor = connection.cursor()
            cursor.execute(statement, values)
            return cursor.fetchall() if cursor.description else None


@contextmanager
def running_postgres(home: Path, port: int) -> Iterator[Database]:
    """Create a database under `home`, and serve it on `port` for the duration of the block."""
    programs = conda.programs("postgresql", "postgresql==18.6") / "bin"
    data = home / "database"
    run(
        *AS_NOBODY,
        programs / "initdb",
        "--username=airflow",
        "--auth=trust",
        "--encoding=UTF8",
        "--no-sync",
        data,
    )
    settings = {"port": port, "listen_addresses": "127.0.0.1", "unix_socket_directories": "", "fsync": "off"}
    settings |= {"dynamic_shared_memory_type": "mmap"}
    options = [f"--{name}={value}" for name, value in settings.items()]
    command: list[str | Path] = [*CONFINED, "--ipc", *AS_NOBODY, programs / "postgres", "-D", data, *options]
    database = Database(port)

    def is_ready() -> Any:
        with suppress(psycopg2.OperationalError):
            return database("select 1")

    with (
        (home / "postgres.out").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(is_ready, "PostgreSQL")
            yield database
        finally:
            server.kill()
