"""PostgreSQL on loopback. SQLite's one lock fails requests that come at once."""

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

# It refuses to run as root, and in a user namespace of its own it does not seem to.
AS_NOBODY = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]
# In a process namespace of its own, nothing that a service starts can outlive us.
CONFINED = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


@contextmanager
def reserved_port(port: int = 0) -> Iterator[int]:
    """Bound and not listening: a server may take it, and the kernel gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
        yield holder.getsockname()[1]


class Database:
    def __init__(self, port: int) -> None:
        self.address = f"airflow@127.0.0.1:{port}/postgres"

    def __call__(self, statement: str, *values: object) -> Any:
        with closing(psycopg2.connect(f"postgresql://{self.address}")) as connection, connection:
            cursor = connection.cursor()
            cursor.execute(statement, values)
            return cursor.fetchall() if cursor.description else None


@contextmanager
def running_postgres(home: Path, port: int) -> Iterator[Database]:
    programs, data = conda.programs("postgresql", "postgresql==18.6") / "bin", home / "database"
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

    def answers() -> Any:
        with suppress(psycopg2.OperationalError):
            return database("select 1")

    with (
        (home / "postgres.out").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(answers, "PostgreSQL")
            yield database
        finally:
            server.kill()
