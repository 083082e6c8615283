"""A process that runs triggers on one event loop, with nothing of a triggerer around them."""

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
    """`seconds` and `kibibytes` are what it took until each had seen its job, beyond the imports."""

    process: subprocess.Popen
    notes: Path
    seconds: float = 0
    kibibytes: float = 0

    def cpu(self) -> float:
        return meters.cpu_milliseconds(self.process.pid)

    def read(self) -> dict[str, Any]:
        assert self.process.poll() is None, "The waiters have ended."
        return dict(json.loads(line) for line in self.notes.read_text().splitlines(True) if line[-1] == "\n")

    def fired(self) -> dict[int, float]:
        return {index: at for index, at in self.read().items() if isinstance(index, int)}


@contextmanager
def waiting(triggers: list[Any], kubeconfig: Path) -> Iterator[Waiters]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "triggers").write_text(json.dumps(triggers))
        (notes := Path(folder, "notes")).touch()
        command = [sys.executable, "-m", "benchmarks.waiters", folder]
        env = airflow_home.environment(stage.connections(kubeconfig) | {"AIRFLOW_HOME": folder})
        with subprocess.Popen(command, env=env, cwd=PROJECT, stdout=subprocess.DEVNULL) as process:
            try:
                waiters = Waiters(process, notes)
                waiters.seconds, waiters.kibibytes = wait_until(
                    lambda: waiters.read().get("started"), "the waiters to start", 900, every=1
                )
                yield waiters
            finally:
                process.kill()


async def _wait(folder: Path) -> None:
    def note(key: object, value: object) -> None:
        print(json.dumps([key, value]), file=notes, flush=True)

    async def run(index: int, trigger: Any) -> None:
        event = await anext(trigger.run())
        note(index, time.time())
        assert event.payload.get("state", event.payload.get("status")) in ("Completed", "success"), event

    stored, notes = json.loads((folder / "triggers").read_text()), (folder / "notes").open("a")
    module, _, name = stored[0][0].rpartition(".")
    kind = getattr(import_module(module), name)
    for lazy in ("kubernetes.config", "airflow.sdk.execution_time.supervisor"):
        import_module(lazy)
    began, before = time.monotonic(), psutil.Process().memory_info().rss
    async with asyncio.TaskGroup() as group:
        looks = []
        for index, (_, arguments) in enumerate(stored):
            looks.append(_look_of(trigger := kind(**arguments)))
            group.create_task(run(index, trigger))
            await asyncio.sleep(0)
        for has_looked in looks:
            while not has_looked():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        note("started", [time.monotonic() - began, (psutil.Process().memory_info().rss - before) / 1024])


def _look_of(trigger: Any) -> Callable[[], bool]:
    """Return a function that says whether the trigger has seen its job."""
    if not hasattr(trigger, "begin_wait"):
        return lambda: trigger.hook._cached_kube_client is not None
    run, positions = trigger._new_run(), []
    new_monitor = run._monitor
    run._monitor = lambda *arguments: positions.append(arguments[-1]) or new_monitor(*arguments)
    trigger._new_run = lambda: run
    return lambda: bool(positions) and positions[0].progress.attempt is not None


if __name__ == "__main__":
    asyncio.run(_wait(Path(sys.argv[1])))
