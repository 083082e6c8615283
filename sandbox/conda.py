"""Install conda-forge packages with no conda on the machine."""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sandbox.cache import cached, run
from sandbox.layout import cache_dir


def install(specs: Sequence[str], folder: Path, used_at: str | None = None) -> None:
    """Install the packages `specs` into `folder`.

    `used_at` is the path that the folder will have inside an image, if it is meant for one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # The install runs in a subprocess, because Ctrl-C cannot interrupt the installer's threads.
    run(sys.executable, "-m", __name__, folder, used_at or folder, *specs)


def programs(name: str, *specs: str) -> Path:
    """Return a cached conda prefix with the packages `specs`, installing them on first use."""
    return cached(name, specs, f"Installing {name}", lambda folder: install(specs, folder))


async def _install(folder: str, used_at: str, *specs: str) -> None:
    import rattler

    # Hide CUDA from the solver, so that a machine with a GPU gets the same small packages as any other.
    detected = rattler.VirtualPackage.detect()
    virtual_packages = [package for package in detected if "__cuda" not in str(package.into_generic())]
    gateway = rattler.Gateway(cache_dir=cache_dir() / "conda-index")
    records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=virtual_packages)
    # Installed files are hard links into the package cache. With a shared cache, one install would touch the
    # files of another, and fail the `tar` that is packing them. So each install has its own cache.
    with tempfile.TemporaryDirectory(dir=folder) as packages:
        await rattler.install(
            records, folder, cache_dir=Path(packages), alternative_target_prefix=used_at, show_progress=False
        )


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
