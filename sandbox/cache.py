"""Build programs and images once, show the progress, and keep them in a cache that checkouts share."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from sandbox import SandboxError
from sandbox.layout import cache_dir

_stopping = threading.Event()


def log(text: str) -> None:
    sys.stderr.write(f"[sandbox] {text}\n")
    sys.stderr.flush()


@contextmanager
def progress(what: str) -> Iterator[None]:
    """Log the start and the end of a step, and its elapsed time every 30 seconds in between."""
    began = time.monotonic()
    ended = threading.Event()

    def report_elapsed() -> None:
        while not ended.wait(30):
            log(f"{what}: {time.monotonic() - began:.0f} s so far")

    log(f"{what} ...")
    threading.Thread(target=report_elapsed, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
    log(f"{what}: done in {time.monotonic() - began:.0f} s")


def cached(name: str, recipe: object, what: str, build: Callable[[Path], None]) -> Path:
    """Return a cache folder, calling `build` to fill it unless an earlier build finished.

    The folder's name includes a hash of `repr(recipe)`, so any change to the recipe causes a new build.
    `what` describes the build in progress messages.
    """
    folder = cache_dir() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    finished = folder / ".finished"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            with progress(what):
                build(folder)
            finished.touch()
    return folder


def run_in_parallel(steps: Sequence[Callable[[], object]]) -> None:
    """Run `steps` in parallel threads, and raise the first error in their order.

    Ctrl-C ends only the commands that are already running. So after an interrupt or an error, `run` refuses
    to start commands until every step has ended.
    """
    pool = ThreadPoolExecutor(len(steps))
    try:
        futures = [pool.submit(step) for step in steps]
        for future in futures:
            future.result()
    finally:
        _stopping.set()
        pool.shutdown()
        _stopping.clear()


def run(*command: str | Path, env: Mapping[str, str] | None = None, stdin: str = "") -> str:
    """Run a command and return its stdout, or raise a SandboxError with its output if it fails."""
    if _stopping.is_set():
        raise SandboxError("The install is stopping.")
    result = subprocess.run(command, env=env, input=stdin, capture_output=True, text=True)
    if result.returncode:
        command_line = " ".join(map(str, command))
        raise SandboxError(f"`{command_line}` failed:\n{(result.stdout + result.stderr)[-4000:]}")
    return result.stdout
