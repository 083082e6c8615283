"""Run the command `exec`, which opens a shell in a rank's container."""

import asyncio
import json
import os
import shutil
import sys
import termios
import threading
import tty
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from airflow_provider_konduktor._core.jobs.actions import lookup
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube import exec as remote
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.manifests.conventions import HOME
from airflow_provider_konduktor._runtime.admin import log_download
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor.cli.runner import Command

# The pod of a manifest has no such script.
START = (
    f'[ ! -e {HOME}/job/shell.sh ] || exec /bin/sh {HOME}/job/shell.sh "$@"; [ $# != 0 ] || set sh; exec "$@"'
)
RESIZE_POLL_SECONDS = 0.25


def execute(command: Command) -> int:
    args = command.args
    words = [] if args.command is None else ["/bin/sh", "-c", args.command]
    with command.clusters() as (clusters, namespace):
        place = places.locate_logs(clusters, JobRef(args.job, namespace))
        session, namespace = clusters.session(place.connection), place.ref.namespace
        name = log_download.find(session, place.ref, command.hook.log, use_store=False).name
        state = session.call(lookup.get_state, JobRef(name, namespace, place.ref.uid))
        pods = [pod for pod in state.live_pods if pod.phase == "Running"] if state else []
        running = {pod.number: pod for pod in pods if not pod.main_terminated}
        if (pod := running.get(args.rank)) is None:
            others = f"The running ranks are {', '.join(map(str, sorted(running)))}." if running else ""
            advice = "To keep a pod that fails, set resources.job_config.hold_failed_seconds."
            raise NotFound(f"Rank {args.rank} of {name} is not running. {others or advice}")
        is_terminal = os.isatty(0) and os.isatty(1)
        streams = remote.Streams(lambda: _read_input(is_terminal), _write_output, is_terminal)
        with _raw_terminal(is_terminal):
            start = ["/bin/sh", "-c", START, "sh", *words]
            return session.call(remote.execute, namespace, pod.name, pod.main_container, start, streams)


@contextmanager
def _raw_terminal(is_terminal: bool) -> Iterator[None]:
    """Pass every key to the container's terminal, including Ctrl-C."""
    settings = termios.tcgetattr(0) if is_terminal else None
    if settings:
        tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        if settings:
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


async def _read_input(is_terminal: bool) -> AsyncIterator[tuple[int, bytes]]:
    """Yield standard input until it ends, and the terminal's size whenever that changes."""
    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[bytes](1)

    def read() -> None:
        with suppress(RuntimeError):  # The command has ended, and the event loop with it.
            while True:
                asyncio.run_coroutine_threadsafe(chunks.put(data := os.read(0, 1 << 16)), loop).result()
                if not data:
                    return

    # A read cannot be cancelled, so its thread must not keep the process alive.
    threading.Thread(target=read, daemon=True).start()
    size = None
    while True:
        if is_terminal and size != shutil.get_terminal_size():
            size = shutil.get_terminal_size()
            yield remote.RESIZE, json.dumps({"Width": size.columns, "Height": size.lines}).encode()
        with suppress(TimeoutError):
            async with asyncio.timeout(RESIZE_POLL_SECONDS):
                data = await chunks.get()
            if not data:
                return
            yield remote.STDIN, data


def _write_output(stream: int, data: bytes) -> None:
    file = sys.__stderr__ if stream == remote.STDERR else sys.__stdout__
    assert file is not None
    file.buffer.write(data)
    file.buffer.flush()
