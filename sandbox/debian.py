"""Unpack Debian packages into a folder. The machine's own packages and lists stay as they are."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sandbox.cache import run


def unpack(packages: Sequence[str], root: Path, without: Sequence[str] = ()) -> None:
    """Unpack `packages` and all that they depend on, except those named in `without`."""
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        apt = Path(scratch)
        (apt / "lists" / "partial").mkdir(parents=True)
        (apt / "archives" / "partial").mkdir(parents=True)
        # The machine's hooks would clean its own cache after an update of ours.
        (apt / "no-hooks.conf").write_text(
            "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
        )
        command = [
            "apt-get",
            f"--config-file={apt}/no-hooks.conf",
            f"-oDir::State::lists={apt}/lists",
            f"-oDir::Cache={apt}",
            f"-oDir::State::status={os.devnull}",
            "-oDebug::NoLocking=1",
            "-oAPT::Sandbox::User=root",
        ]
        run(*command, "update")
        run(*command, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
        for package in sorted(apt.glob("archives/*.deb")):
            if package.name.split("_")[0] not in without:
                script = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'
                run("bash", "-o", "pipefail", "-c", script, "unpack", package, root)
    for name in ("doc", "locale", "man"):
        shutil.rmtree(root / "usr" / "share" / name, ignore_errors=True)
