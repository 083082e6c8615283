"""The programs that make up the cluster. Each function installs its own on first use."""

import os
import shutil
from pathlib import Path

from sandbox import conda, debian
from sandbox.cache import cached, run

KUBERNETES_VERSION = "1.34.3"
# Choose a Kueue that requires this very JobSet. The two then share most of their packages.
CONTROLLERS = {"jobset": "v0.12.0", "kueue": "v0.19.0"}


def kubernetes() -> Path:
    return conda.programs(
        "kubernetes",
        *(f"kubernetes-{part}=={KUBERNETES_VERSION}" for part in ("server", "node", "client")),
        "etcd==3.4.16",
        "coredns==1.8.4",
        "runc==1.4.1",
        "cni-plugins==1.3.0",
    )


def runtime() -> Path:
    """A root folder with containerd, iptables and a static BusyBox, which conda-forge lacks."""
    packages = ("iptables", "busybox-static")
    # Debian 12's containerd, 1.6.20, can drop what a container prints just before it exits.
    newer = {"containerd": "trixie"}

    def build(root: Path) -> None:
        debian.unpack(packages, root, without=("libc6", "libgcc-s1"), from_release=newer)
        for name in ("iptables", "iptables-save", "iptables-restore"):
            for family in (name, name.replace("ip", "ip6", 1)):
                (root / "usr" / "sbin" / family).symlink_to("xtables-nft-multi")

    return cached("runtime", (packages, newer), "Installing containerd", build)


def busybox() -> Path:
    return runtime() / "usr" / "bin" / "busybox"


def jobset() -> Path:
    """A folder with the controller, `jobset`, and its manifests under `components`."""

    def build(folder: Path) -> None:
        _build_controller("jobset", "", folder, workspace=folder / "go")

    return cached("jobset", CONTROLLERS, "Building the JobSet controller (this takes minutes)", build)


def kueue() -> Path:
    """Likewise. The demo does without it, so it is built when a test first asks for it."""
    workspace = jobset() / "go"

    def build(folder: Path) -> None:
        _build_controller("kueue", "/cmd/kueue", folder, workspace)
        shutil.rmtree(workspace)

    return cached("kueue", CONTROLLERS, "Building Kueue (this takes minutes)", build)


def _build_controller(name: str, package: str, folder: Path, workspace: Path) -> None:
    """As parts of one module, so that the second build finds what the first has compiled."""
    go = conda.programs("go", "go-nocgo==1.26.3") / "bin" / "go"
    workspace.mkdir(exist_ok=True)
    required = [f"require sigs.k8s.io/{module} {version}\n" for module, version in CONTROLLERS.items()]
    (workspace / "go.mod").write_text("".join(["module controllers\ngo 1.26.0\n", *required]))
    env = {key: value for key, value in os.environ.items() if key != "GOROOT"} | {
        "GOBIN": str(folder),
        "GOPATH": str(workspace / "path"),
        "GOMODCACHE": str(workspace / "modules"),
        "GOCACHE": str(workspace / "build"),
        "GOWORK": "off",
        "CGO_ENABLED": "0",
        "GOGC": "400",  # The compiler spends much of a cold build collecting garbage.
    }
    # Unoptimised, since this build is most of a cold start and the controller mostly waits.
    flags = ("-mod=mod", "-modcacherw", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w")
    run(go, "-C", workspace, "install", *flags, f"sigs.k8s.io/{name}{package}", env=env)
    source = workspace / "modules" / "sigs.k8s.io" / f"{name}@{CONTROLLERS[name]}"
    shutil.copytree(source / "config" / "components", folder / "components")
