"""Create and remove the cgroup of a sandbox's pods, which does not go away with the node's namespaces."""

import os
from pathlib import Path

from sandbox.waiting import wait_until

ROOT = Path("/sys/fs/cgroup")


def folders(name: str) -> list[Path]:
    """Return the cgroup's folders: one under cgroup v2, and one for each controller under v1."""
    if (ROOT / "cgroup.controllers").exists():
        return [ROOT / name]
    return [path / name for path in ROOT.iterdir() if (path / "cgroup.procs").exists()]


def create(name: str) -> None:
    for folder in folders(name):
        folder.mkdir(exist_ok=True)
        # A v1 cpuset starts with no CPUs or memory nodes, and no process can join it until it has some.
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (folder.parent / setting).exists():
                (folder / setting).write_text((folder.parent / setting).read_text())


def remove(name: str) -> None:
    def try_remove() -> bool:
        try:
            for folder in folders(name):
                for path, _, _ in os.walk(folder, topdown=False):
                    Path(path).rmdir()
        except OSError:  # A cgroup is busy until the kernel has reaped its last process.
            return False
        return True

    wait_until(try_remove, f"the control group {name} to empty")
