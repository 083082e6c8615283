"""Install Python packages that conda-forge lacks into the conda prefix of an image."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sandbox.cache import run


def install(requirements: Sequence[str], without: Sequence[str], prefix: Path, used_at: str) -> None:
    """Install `requirements` and their dependencies into `prefix`, except those named in `without`.

    `used_at` is the path that `prefix` will have inside the image.
    """
    with tempfile.NamedTemporaryFile("w") as excluded:
        excluded.write("\n".join(without))
        excluded.flush()
        # Without bytecode in the image, every container would compile what it imports.
        options = ("--no-cache", "--compile-bytecode", f"--excludes={excluded.name}")
        run(
            sys.executable,
            "-m",
            "uv",
            "pip",
            "install",
            f"--python={prefix}/bin/python",
            *options,
            *requirements,
        )
    for script in (prefix / "bin").iterdir():
        if not script.is_symlink() and (text := script.read_bytes()).startswith(b"#!"):
            script.write_bytes(text.replace(bytes(prefix), used_at.encode()))
