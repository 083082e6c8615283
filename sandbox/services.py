"""Run Airflow's long-running commands, such as the scheduler, as child processes."""

import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil

from sandbox import airflow_home
from sandbox.postgres import CONFINED


class Service:
    """One Airflow command, which can be started, stopped and started again."""

    def __init__(self, home: Path, name: str, variables: Mapping[str, str], *arguments: str) -> None:
        self.name = name
        self.output = home / f"{name}.out"
        self.started_at: datetime | None = None
        self._command = [*CONFINED, str(airflow_home.BIN / "airflow"), *arguments]
        self.variables = {**variables, "PGAPPNAME": name}
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if not self.is_up:
            self.started_at = datetime.now(UTC)
            with self.output.open("a") as output:
                environment = airflow_home.environment(self.variables)
                self._process = subprocess.Popen(self._command, env=environment, stdout=output, stderr=output)

    @property
    def is_up(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def processes(self) -> list[psutil.Process]:
        """Return the command's process and its descendants, without the `unshare` that wraps them."""
        if self._process and self.is_up:
            return list(psutil.Process(self._process.pid).children(recursive=True))
        return []

    def signal_all(self, number: int) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self) -> None:
        """Stop the service gracefully with SIGTERM, as the restart of a deployment does."""
        assert self._process
        self.processes()[0].terminate()
        self._process.wait(120)

    def kill(self) -> None:
        if self._process and self.is_up:
            self.signal_all(signal.SIGKILL)
            self._process.kill()
            self._process.wait()
