"""Stand-ins for public images, under their public names, since the sandbox has no registry."""

import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sandbox import conda, debian, image_archive, programs
from sandbox.cache import cached, run

PAUSE = "sandbox.invalid/pause:1"
PYTORCH = "pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime"


@dataclass(frozen=True)
class Recipe:
    base: Literal["busybox", "debian", "dash"]
    packages: tuple[str, ...] = ()
    prefix: str = "/usr/local"
    user: str = ""
    command: tuple[str, ...] = ("sh",)


RECIPES = {
    # As process 1, `sleep` alone would ignore SIGTERM.
    PAUSE: Recipe("busybox", command=("sh", "-c", "trap exit TERM; sleep 2147483647 & wait")),
    "busybox:1.37": Recipe("busybox"),
    "busybox:1.37-musl": Recipe("busybox"),
    "python:3.12-slim": Recipe("debian", ("python=3.12", "pip")),
    PYTORCH: Recipe(
        "debian",
        ("python=3.12", "pip", "pytorch-cpu==2.9.1", "libblas * *openblas", "scikit-learn"),
        prefix="/opt/conda",
    ),
    "sandbox.invalid/busybox-nonroot:1": Recipe("busybox", user="4321:4321"),
    "sandbox.invalid/sh-only:1": Recipe("dash"),
}


def archive(tag: str) -> Path:
    """The image's archive, built on first use."""
    recipe = RECIPES[tag]

    def build(folder: Path) -> None:
        roots = [_base(recipe.base)]
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if recipe.packages:
                roots.append(Path(scratch) / "root")
                prefix = roots[-1] / recipe.prefix.lstrip("/")
                conda.install(recipe.packages, prefix, used_at=recipe.prefix)
                shutil.rmtree(prefix / "include")
            config = {
                "Env": [f"PATH={recipe.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
                "User": recipe.user,
                "Cmd": recipe.command,
            }
            image_archive.pack(folder / "image.tar", tag, roots, config)

    name = "image-" + re.sub(r"\W+", "-", tag)
    return cached(name, recipe, f"Building the image {tag}", build) / "image.tar"


def _base(kind: str) -> Path:
    def build(root: Path) -> None:
        if kind == "busybox":
            (root / "bin").mkdir()
            busybox = shutil.copy(programs.busybox(), root / "bin")
            for applet in set(run(busybox, "--list").split()) - {"busybox"}:
                (root / "bin" / applet).symlink_to("busybox")
        elif kind == "debian":
            debian.unpack(("bash", "coreutils", "dash", "findutils", "grep", "gzip", "sed", "tar"), root)
        else:
            _copy_shell_alone(_base("debian"), root)
        for name, mode in (("etc", 0o755), ("root", 0o700), ("tmp", 0o1777), (".", 0o755)):
            (root / name).mkdir(exist_ok=True)
            (root / name).chmod(mode)
        (root / "etc" / "passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
        (root / "etc" / "group").write_text("root:x:0:\n")

    return cached(f"root-{kind}", kind, f"Preparing the {kind} base", build)


def _copy_shell_alone(source: Path, root: Path) -> None:
    libraries = "lib/x86_64-linux-gnu"
    for origin, target in (
        ("bin/dash", "bin/sh"),
        (f"{libraries}/libc.so.6", f"{libraries}/libc.so.6"),
        (f"{libraries}/ld-linux-x86-64.so.2", "lib64/ld-linux-x86-64.so.2"),
    ):
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / origin, root / target)
