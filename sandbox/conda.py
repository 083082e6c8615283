"""Install conda-forge packages with no conda on the machine."""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sandbox.cache import cached, run
from sandbox.layout import cache_dir


def install(specs: Sequence[str], folder: Path, used_at: str | None = None) -> None:
    """Install into `folder`. `used_at` is where an image will hold that folder."""
    folder.mkdir(parents=True, exist_ok=True)
    # A process of its own, because Ctrl-C cannot interrupt the installer's threads.
    run(sys.executable, "-m", __name__, folder, used_at or folder, *specs)


def programs(name: str, *specs: str) -> Path:
    """The cached prefix that holds these packages."""
    return cached(name, specs, f"Installing {name}", lambda folder: install(specs, folder))


async def _install(folder: str, used_at: str, *specs: str) -> None:
    import rattler

    # With no CUDA in sight, a machine with a GPU gets the same small packages as any other.
    machine = [p for p in rattler.VirtualPackage.detect() if "__cuda" not in str(p.into_generic())]
    gateway = rattler.Gateway(cache_dir=cache_dir() / "conda-index")
    records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=machine)
    # Files are hard links into the package cache. Were it shared, an install would touch another's files,
    # and fail the tar that is packing them.
    with tempfile.TemporaryDirectory(dir=folder) as packages:
        await rattler.install(
            records, folder, cache_dir=Path(packages), alternative_target_prefix=used_at, show_progress=False
        )


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
