"""Unpack Debian packages into a folder, without changing the machine's own packages or package lists."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandbox import SandboxError
from sandbox.cache import run


def unpack(
    packages: Sequence[str],
    root: Path,
    without: Sequence[str] = (),
    from_release: Mapping[str, str] | None = None,
) -> None:
    """Unpack `packages` and their dependencies into `root`, except those named in `without`.

    `from_release` maps further packages to the Debian release to take each from, without its dependencies. If
    apt knows no Debian mirror, those packages come from the machine's own distribution.
    """
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        folder = Path(scratch)
        apt = _apt(folder)
        run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
        for name, release in (from_release or {}).items():
            mirror = _mirror(apt)
            source = _apt(folder / name, f"deb {mirror} {release} main") if mirror else apt
            run("env", f"--chdir={folder}/archives", *source, "download", name)
        for package in sorted(folder.glob("archives/*.deb")):
            if package.name.split("_")[0] not in without:
                script = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'
                run("bash", "-o", "pipefail", "-c", script, "unpack", package, root)
    for name in ("doc", "locale", "man"):
        shutil.rmtree(root / "usr" / "share" / name, ignore_errors=True)


def unpack_upstream_source(package: str, release: str, target: Path) -> None:
    """Unpack the upstream archive of a source package of that Debian release, without Debian's patches."""
    target.mkdir()
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        folder = Path(scratch)
        if not (mirror := _mirror(_apt(folder / "own"))):
            raise SandboxError(f"The source of {package} comes from Debian, and apt knows no mirror of it.")
        apt = _apt(folder, f"deb-src {mirror} {release} main")
        run("env", f"--chdir={folder}", *apt, "source", "--download-only", package)
        [archive] = folder.glob("*.orig.tar.*z*")
        run("tar", "--extract", "--strip-components=1", f"--file={archive}", f"--directory={target}")


def _mirror(apt: list[str]) -> str | None:
    """Return the URL of a Debian mirror that `apt` uses, or None if it uses none."""
    urls = run(*apt, "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
    return urls[0] if urls else None


def _apt(folder: Path, source: str | None = None) -> list[str]:
    """Download package lists into `folder`, and return an apt-get command that uses them.

    `source` is a line of sources.list. Without it, the machine's own sources are used.
    """
    (folder / "lists" / "partial").mkdir(parents=True)
    (folder / "archives" / "partial").mkdir(parents=True)
    # The machine's apt hooks would otherwise clean the machine's cache after this update.
    (folder / "no-hooks.conf").write_text(
        "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
    )
    command = [
        "apt-get",
        f"--config-file={folder}/no-hooks.conf",
        f"-oDir::State::lists={folder}/lists",
        f"-oDir::Cache={folder}",
        f"-oDir::State::status={os.devnull}",
        "-oDebug::NoLocking=1",
        "-oAPT::Sandbox::User=root",
    ]
    if source:
        (folder / "sources.list").write_text(f"{source}\n")
        command += [f"-oDir::Etc::sourcelist={folder}/sources.list", f"-oDir::Etc::sourceparts={os.devnull}"]
    run(*command, "update")
    return command
