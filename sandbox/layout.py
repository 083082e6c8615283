"""Where the sandbox keeps its files."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent


def cache_dir() -> Path:
    """Programs and images, shared by every checkout."""
    if chosen := os.environ.get("KONDUKTOR_SANDBOX_CACHE"):
        return Path(chosen).resolve()
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base).resolve() / "airflow-provider-konduktor"


@dataclass(frozen=True)
class Layout:
    """The files of one checkout's sandbox."""

    checkout: Path = PROJECT

    @property
    def name(self) -> str:
        return "konduktor-" + hashlib.sha256(bytes(self.checkout)).hexdigest()[:12]

    @property
    def home(self) -> Path:
        """What a person reads or sources."""
        return self.checkout / ".sandbox"

    @property
    def kubeconfig(self) -> Path:
        return self.home / "kubeconfig"

    @property
    def logs(self) -> Path:
        return self.home / "logs"

    @property
    def node(self) -> Path:
        """The node's disk. Its unpacked images outlive a run, which makes the next start quick."""
        return cache_dir() / "nodes" / self.name

    @property
    def lock(self) -> Path:
        """Locked for as long as the keeper lives, and holds its process id."""
        return self.node / "keeper.lock"

    @property
    def run(self) -> Path:
        """Emptied at each start."""
        return self.node / "run"

    @property
    def ready(self) -> Path:
        return self.run / "ready"

    def wanted(self, part: str) -> Path:
        """Asks the node to add a part that the demo does without."""
        return self.run / f"{part}-wanted"

    def added(self, part: str) -> Path:
        return self.run / f"{part}-ready"
