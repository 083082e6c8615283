"""The keeper is the process that supervises the sandbox from the host.

It holds the sandbox's lock, starts the node in new namespaces, and cleans up when the node exits. It is the
only process of the sandbox that is outside those namespaces.
"""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from sandbox import buckets, cgroups
from sandbox.layout import Layout
from sandbox.support import NAMESPACES

# The host reaches the API server, the log store, the gateway's two ports and the buckets.
LISTENERS = 4 + buckets.LISTENERS


def clean_up(layout: Layout) -> None:
    """Remove the files and the cgroup that outlive the node's namespaces.

    The caller must hold the lock.
    """
    layout.ready.unlink(missing_ok=True)
    cgroups.remove(layout.name)
    shutil.rmtree(layout.run, ignore_errors=True)
    layout.kubeconfig.unlink(missing_ok=True)


def main(checkout: str, lock_fd: str, lifetime: str) -> None:
    """Run the node until it exits or SIGTERM arrives.

    If `lifetime` is "tied", the node also stops when stdin closes, which happens when the parent process
    exits.
    """
    layout = Layout(Path(checkout))
    fcntl.flock(int(lock_fd), fcntl.LOCK_EX | fcntl.LOCK_NB)
    # The node exits when this pipe closes, which also happens if the keeper is killed.
    read_fd, write_fd = os.pipe()
    stop_pipe = os.fdopen(write_fd, "wb", buffering=0)
    signal.signal(signal.SIGTERM, lambda *_: stop_pipe.close())
    layout.lock.write_text(str(os.getpid()))

    def stop_when_parent_exits() -> None:
        os.read(0, 1)
        stop_pipe.close()

    if lifetime == "tied":
        threading.Thread(target=stop_when_parent_exits, daemon=True).start()
    clean_up(layout)
    try:
        layout.run.mkdir()
        cgroups.create(layout.name)
        listeners = [socket.create_server(("127.0.0.1", 0), backlog=1024) for _ in range(LISTENERS)]
        fds = [listener.fileno() for listener in listeners]
        node = [sys.executable, "-m", "sandbox.node", checkout, ",".join(map(str, fds))]
        subprocess.run(["unshare", *NAMESPACES, *node], stdin=read_fd, pass_fds=fds)
    finally:
        clean_up(layout)


if __name__ == "__main__":
    main(*sys.argv[1:])
