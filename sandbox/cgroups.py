"""The control group that holds a sandbox's pods: the one thing that namespaces do not clean up."""

import os
from pathlib import Path

from sandbox.waiting import wait_until

ROOT = Path("/sys/fs/cgroup")


def folders(name: str) -> list[Path]:
    """The group's folder in each hierarchy: one under cgroup v2, one a controller under v1."""
    if (ROOT / "cgroup.controllers").exists():
        return [ROOT / name]
    return [path / name for path in ROOT.iterdir() if (path / "cgroup.procs").exists()]


def create(name: str) -> None:
    for folder in folders(name):
        folder.mkdir(exist_ok=True)
        # A v1 cpuset starts empty, and then admits no process.
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (folder.parent / setting).exists():
                (folder / setting).write_text((folder.parent / setting).read_text())


def remove(name: str) -> None:
    def removed() -> bool:
        try:
            for folder in folders(name):
                for path, _, _ in os.walk(folder, topdown=False):
                    Path(path).rmdir()
        except OSError:  # Busy until the kernel has reaped its last process.
            return False
        return True

    wait_until(removed, f"the control group {name} to empty")
