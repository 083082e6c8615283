"""Build BusyBox as the default helper image has it: upstream's default configuration, static, with musl.

Every job of several nodes runs its barrier on this BusyBox's `nc`. Debian's binary package has another `nc`,
so only upstream's source is taken from Debian.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

from sandbox import debian
from sandbox.cache import cached, run

# Debian 13 has BusyBox 1.37.
RELEASE = "trixie"
# `tc` does not compile with the headers of Linux 6.8 or later, and no script of ours uses it.
OPTIONS = {"CONFIG_STATIC": "y", "CONFIG_TC": "n"}
RECIPE = (RELEASE, OPTIONS)


def program() -> Path:
    """Return the path of the BusyBox binary, building it on first use."""
    return cached("busybox", RECIPE, "Building BusyBox", _build) / "busybox"


def _build(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, headers = Path(scratch, "source"), Path(scratch, "musl")
        debian.unpack_upstream_source("busybox", RELEASE, source)
        debian.unpack(("musl-dev", "linux-libc-dev"), headers)
        make = ("make", "-C", source, f"--jobs={os.cpu_count()}", f"CC=gcc {_musl_flags(headers)}")
        run(*make, "defconfig")
        config = (source / ".config").read_text()
        for name, value in OPTIONS.items():
            config = re.sub(rf"(?m)^(# )?{name}[= ].*", f"{name}={value}", config)
        (source / ".config").write_text(config)
        run(*make, "busybox")
        shutil.move(source / "busybox", folder)


def _musl_flags(root: Path) -> str:
    """Return the gcc flags for using the musl and kernel headers that are unpacked under `root`."""
    specs = root / "usr/lib/x86_64-linux-musl/musl-gcc.specs"
    specs.write_text(specs.read_text().replace("/usr/", f"{root}/usr/"))
    return f"-specs={specs} -idirafter {root}/usr/include -idirafter {root}/usr/include/x86_64-linux-gnu"
