"""Run triggers on one event loop in a subprocess, without the overhead of Airflow's triggerer."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from benchmarks import meters, stage
from sandbox import airflow_home
from sandbox.layout import PROJECT
from sandbox.waiting import wait_until


@dataclass
class Waiters:
    """A handle on the subprocess that runs the triggers.

    `seconds` and `kibibytes` are the time and memory that it took until every trigger had seen its job, not
    counting imports.
    """

    process: subprocess.Popen
    results: Path
    seconds: float = 0
    kibibytes: float = 0

    def cpu(self) -> float:
        """Return the milliseconds of CPU that the subprocess has used."""
        return meters.cpu_milliseconds(self.process.pid)

    def read(self) -> dict[str, Any]:
        """Return the results that the subprocess has written in full so far."""
        assert self.process.poll() is None, "The waiters have ended."
        lines = self.results.read_text().splitlines(keepends=True)
        return dict(json.loads(line) for line in lines if line.endswith("\n"))

    def fired(self) -> dict[int, float]:
        """Return the time at which each trigger fired, by index."""
        return {index: at for index, at in self.read().items() if isinstance(index, int)}


@contextmanager
def waiting(triggers: list[Any], kubeconfig: Path) -> Iterator[Waiters]:
    """Run the serialized `triggers` in a subprocess, and yield once each has seen its job."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "triggers").write_text(json.dumps(triggers))
        results = Path(folder, "notes")
        results.touch()
        command = [sys.executable, "-m", "benchmarks.waiters", folder]
        env = airflow_home.environment(stage.connections(kubeconfig) | {"AIRFLOW_HOME": folder})
        with subprocess.Popen(command, env=env, cwd=PROJECT, stdout=subprocess.DEVNULL) as process:
            try:
                waiters = Waiters(process, results)
                waiters.seconds, waiters.kibibytes = wait_until(
                    lambda: waiters.read().get("started"), "the waiters to start", 900, every=1
                )
                yield waiters
            finally:
                process.kill()


async def _run_triggers(folder: Path) -> None:
    def record(key: object, value: object) -> None:
        print(json.dumps([key, value]), file=results, flush=True)

    async def run(index: int, trigger: Any) -> None:
        event = await anext(trigger.run())
        record(index, time.time())
        assert event.payload.get("state", event.payload.get("status")) in ("Completed", "success"), event

    serialized = json.loads((folder / "triggers").read_text())
    results = (folder / "notes").open("a")
    module, _, name = serialized[0][0].rpartition(".")
    trigger_class = getattr(import_module(module), name)
    for lazy_module in ("kubernetes.config", "airflow.sdk.execution_time.supervisor"):
        import_module(lazy_module)
    began, before = time.monotonic(), psutil.Process().memory_info().rss
    async with asyncio.TaskGroup() as group:
        checks = []
        for index, (_, arguments) in enumerate(serialized):
            trigger = trigger_class(**arguments)
            checks.append(_seen_job_check(trigger))
            group.create_task(run(index, trigger))
            await asyncio.sleep(0)
        for has_seen_job in checks:
            while not has_seen_job():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        record("started", [time.monotonic() - began, (psutil.Process().memory_info().rss - before) / 1024])


def _seen_job_check(trigger: Any) -> Callable[[], bool]:
    """Return a function that says whether the trigger has seen its job."""
    if not hasattr(trigger, "begin_wait"):
        return lambda: trigger.hook._cached_kube_client is not None
    run = trigger._new_run()
    new_monitor = run._monitor
    positions = []

    def recording_monitor(*arguments: Any) -> Any:
        positions.append(arguments[-1])
        return new_monitor(*arguments)

    run._monitor = recording_monitor
    trigger._new_run = lambda: run
    return lambda: bool(positions) and positions[0].progress.attempt is not None


if __name__ == "__main__":
    asyncio.run(_run_triggers(Path(sys.argv[1])))
