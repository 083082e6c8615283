"""Install the cluster's prebuilt programs.

Each function installs its programs on first use, and returns their folder.
"""

import os
from pathlib import Path

from sandbox import conda, controllers, debian
from sandbox.cache import cached

KUBERNETES_VERSION = "1.34.3"


def kubernetes() -> Path:
    return conda.programs(
        "kubernetes",
        *(f"kubernetes-{part}=={KUBERNETES_VERSION}" for part in ("server", "node", "client")),
        "etcd==3.4.16",
        "coredns==1.8.4",
        "runc==1.4.1",
        "cni-plugins==1.3.0",
    )


def seaweedfs() -> Path:
    return conda.programs("seaweedfs", "seaweedfs==4.18")


def runtime() -> Path:
    """Return a root folder with containerd, iptables and iproute2, which conda-forge lacks."""
    packages = ("iptables", "iproute2")
    # Debian 12's containerd, 1.6.20, can drop what a container prints just before it exits.
    newer = {"containerd": "trixie"}

    def build(root: Path) -> None:
        debian.unpack(packages, root, without=("libc6", "libgcc-s1"), from_release=newer)
        for name in ("iptables", "iptables-save", "iptables-restore"):
            for family in (name, name.replace("ip", "ip6", 1)):
                (root / "usr" / "sbin" / family).symlink_to("xtables-nft-multi")

    return cached("runtime", (packages, newer), "Installing containerd", build)


def environment() -> dict[str, str]:
    """Return the variables with which the cluster's programs run."""
    root = runtime() / "usr"
    libraries = root / "lib" / "x86_64-linux-gnu"
    path = [kubernetes() / "bin", controllers.jobset(), root / "bin", root / "sbin"]
    return {
        "PATH": os.pathsep.join([*map(str, path), "/usr/sbin:/usr/bin:/sbin:/bin"]),
        "LD_LIBRARY_PATH": str(libraries),
        "XTABLES_LIBDIR": str(libraries / "xtables"),
        "GOGC": "300",  # On two cores, time is scarcer than memory.
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
    }
