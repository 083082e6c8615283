"""The programs that make up the cluster. Each function installs its own on first use."""

import os
import shutil
import tempfile
from pathlib import Path

from sandbox import conda, debian
from sandbox.cache import cached, run

KUBERNETES_VERSION = "1.34.3"
JOBSET_MODULE = "sigs.k8s.io/jobset@v0.12.0"
KUEUE_MODULE = "sigs.k8s.io/kueue@v0.17.8"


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
    packages = ("containerd", "iptables", "busybox-static")

    def build(root: Path) -> None:
        debian.unpack(packages, root, without=("libc6", "libgcc-s1", "runc"))
        for name in ("iptables", "iptables-save", "iptables-restore"):
            for family in (name, name.replace("ip", "ip6", 1)):
                (root / "usr" / "sbin" / family).symlink_to("xtables-nft-multi")

    return cached("runtime", packages, "Installing containerd", build)


def busybox() -> Path:
    return runtime() / "usr" / "bin" / "busybox"


def jobset() -> Path:
    """A folder with the controller, `jobset`, and its manifests under `components`."""
    return _controller("jobset", JOBSET_MODULE, "", "Building the JobSet controller")


def kueue() -> Path:
    """Likewise. The demo does without it, so it is built when a test first asks for it."""
    return _controller("kueue", KUEUE_MODULE, "/cmd/kueue", "Building Kueue")


def _controller(name: str, module: str, package: str, what: str) -> Path:
    def build(folder: Path) -> None:
        go = conda.programs("go", "go-nocgo==1.26.3") / "bin" / "go"
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            env = {name: value for name, value in os.environ.items() if name != "GOROOT"} | {
                "GOBIN": str(folder),
                "GOPATH": scratch,
                "GOMODCACHE": f"{scratch}/modules",
                "GOCACHE": f"{scratch}/build",
                "CGO_ENABLED": "0",
                "GOGC": "400",  # The compiler spends much of a cold build collecting garbage.
            }
            # Unoptimised, since this build is most of a cold start and the controller mostly waits.
            flags = ("-modcacherw", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w")
            run(go, "install", *flags, module.replace("@", f"{package}@"), env=env)
            shutil.copytree(f"{scratch}/modules/{module}/config/components", folder / "components")

    return cached(name, module, f"{what} (this takes minutes)", build)
