"""Build each thing once, with progress shown, and keep it in the shared cache."""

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


def say(text: str) -> None:
    sys.stderr.write(f"[sandbox] {text}\n")
    sys.stderr.flush()


@contextmanager
def progress(what: str) -> Iterator[None]:
    """Say that a step has begun, that it goes on, and that it has ended."""
    began, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        while not ended.wait(30):
            say(f"{what}: {time.monotonic() - began:.0f} s so far")

    say(f"{what} ...")
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
    say(f"{what}: done in {time.monotonic() - began:.0f} s")


def cached(name: str, recipe: object, what: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills. A changed `recipe`, or an unfinished build, builds it afresh."""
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


def side_by_side(steps: Sequence[Callable[[], object]]) -> None:
    """Ctrl-C ends only the commands that are running, so after it no step may start another."""
    pool = ThreadPoolExecutor(len(steps))
    try:
        for step in [pool.submit(step) for step in steps]:
            step.result()
    finally:
        _stopping.set()
        pool.shutdown()
        _stopping.clear()


def run(*command: str | Path, env: Mapping[str, str] | None = None, stdin: str = "") -> str:
    """Run a command quietly, and show its output only if it fails."""
    if _stopping.is_set():
        raise SandboxError("The install is stopping.")
    done = subprocess.run(command, env=env, input=stdin, capture_output=True, text=True)
    if done.returncode:
        words = " ".join(map(str, command))
        raise SandboxError(f"`{words}` failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout
