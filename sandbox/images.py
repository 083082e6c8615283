"""Stand-ins for public images, under their public names, since the sandbox has no registry."""

import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sandbox import busybox, conda, debian, image_archive
from sandbox.cache import cached, run

PAUSE = "sandbox.invalid/pause:1"
PYTORCH = "pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime"
CUDA = "nvidia/cuda:12.8.1-base-ubuntu24.04"
OPENSSH = "sandbox.invalid/openssh:1"
ROOT = "root:x:0:0:root:/root:/bin/sh\n"
SSH_USERS = "sshd:x:100:65534::/run/sshd:/bin/false\ntrainer:x:4321:4321::/tmp:/bin/bash\n"
LIBRARIES = "lib/x86_64-linux-gnu"
LOADER = "lib64/ld-linux-x86-64.so.2"
# No program in a pod may look for a cloud's metadata service.
OFFLINE = ("AWS_EC2_METADATA_DISABLED=true", "NO_GCE_CHECK=true")
# It knows one query, and answers in the form that NVIDIA documents.
NVIDIA_SMI = """#!/bin/sh
case "$*" in
"--query-gpu=name,memory.total,mig.mode.current --format=csv,noheader,nounits")
    echo "NVIDIA H100 80GB HBM3, 81559, Disabled" ;;
-L) echo "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-00000000-0000-0000-0000-000000000000)" ;;
*) echo "This stand-in for nvidia-smi does not know: $*"; exit 2 ;;
esac
"""
# So that no test reads the kernel log of the machine that it runs on.
DMESG = """#!/bin/sh
echo "[    0.000000] Linux version 6.8.0"
echo "[ 9120.500000] NVRM: Xid (PCI:0000:3b:00): 31, pid=4211, name=python, Ch 00000008, MMU Fault"
"""
WITH_BUSYBOX = ("busybox", "fuse")
CORE_TOOLS = ("bash", "coreutils", "dash", "findutils", "grep", "gzip", "sed", "tar")
DEBIAN_BASES = {
    "debian": CORE_TOOLS,
    "openssh": (*CORE_TOOLS, "openssh-server"),
    "fuse": ("fuse3",),
}


@dataclass(frozen=True)
class Recipe:
    base: Literal["busybox", "debian", "dash", "openssh", "fuse"]
    packages: tuple[str, ...] = ()
    prefix: str = "/usr/local"
    user: str = ""
    command: tuple[str, ...] = ("sh",)
    variables: tuple[str, ...] = OFFLINE
    scripts: tuple[tuple[str, str], ...] = ()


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
    "rclone/rclone:1.73.3": Recipe("fuse", ("rclone==1.73.3",)),
    # It joins no tailnet. It shows what it was given, and ends on SIGTERM as the real one does.
    "tailscale/tailscale:stable": Recipe(
        "busybox",
        command=(
            "sh",
            "-c",
            "trap exit TERM; env | grep -e ^TS_ -e ^KUBERNETES_SERVICE_HOST; sleep 2147483647 & wait",
        ),
    ),
    CUDA: Recipe("busybox", scripts=(("bin/nvidia-smi", NVIDIA_SMI), ("bin/dmesg", DMESG))),
    OPENSSH: Recipe("openssh", ("openmpi=5",)),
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
                shutil.rmtree(prefix / "include", ignore_errors=True)
            if recipe.scripts:
                roots.append(Path(scratch) / "scripts")
                for path, text in recipe.scripts:
                    (roots[-1] / path).parent.mkdir(parents=True, exist_ok=True)
                    (roots[-1] / path).write_text(text)
                    (roots[-1] / path).chmod(0o755)
            config = {
                "Env": [f"PATH={recipe.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin", *recipe.variables],
                "User": recipe.user,
                "Cmd": recipe.command,
            }
            image_archive.pack(folder / "image.tar", tag, roots, config)

    name = "image-" + re.sub(r"\W+", "-", tag)
    return cached(name, (recipe, _base(recipe.base).name), f"Building the image {tag}", build) / "image.tar"


def ssh_client() -> list[str]:
    """The command that runs the image's ssh on this machine, which may have none."""
    root = _base("openssh")
    loader = root / LIBRARIES / "ld-linux-x86-64.so.2"
    return [str(loader), "--library-path", str(loader.parent), str(root / "usr/bin/ssh"), "-F", "/dev/null"]


def _base(kind: str) -> Path:
    def build(root: Path) -> None:
        if kind in DEBIAN_BASES:
            debian.unpack(DEBIAN_BASES[kind], root)
        else:
            # conda-forge's rclone needs the loader, though no library. The public image's needs neither.
            _copy(_base("debian"), root, f"{LIBRARIES}/ld-linux-x86-64.so.2", LOADER)
        if kind == "dash":
            _copy(_base("debian"), root, "bin/dash", "bin/sh")
            _copy(_base("debian"), root, f"{LIBRARIES}/libc.so.6", f"{LIBRARIES}/libc.so.6")
        elif kind in WITH_BUSYBOX:
            _add_busybox(root)
        for name, mode in (("etc", 0o755), ("root", 0o700), ("tmp", 0o1777), (".", 0o755)):
            (root / name).mkdir(exist_ok=True)
            (root / name).chmod(mode)
        (root / "etc" / "passwd").write_text(ROOT + (SSH_USERS if kind == "openssh" else ""))
        (root / "etc" / "group").write_text("root:x:0:\n")

    return cached(
        f"root-{kind}",
        (kind, LOADER, *(busybox.RECIPE if kind in WITH_BUSYBOX else ())),
        f"Preparing the {kind} base",
        build,
    )


def _add_busybox(root: Path) -> None:
    _copy(busybox.program().parent, root, "busybox", "bin/busybox")
    for applet in set(run(busybox.program(), "--list").split()):
        if not (root / "bin" / applet).exists():
            (root / "bin" / applet).symlink_to("busybox")


def _copy(source: Path, root: Path, origin: str, target: str) -> None:
    (root / target).parent.mkdir(parents=True, exist_ok=True)
    # Not from this process: another step's new command would hold the copy open, so it could not run.
    run("cp", "--preserve=mode", source / origin, root / target)
