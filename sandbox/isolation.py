"""Set up the node's new namespaces, so that nothing the node does affects the host."""

import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from sandbox import busybox
from sandbox.cache import run
from sandbox.layout import PROJECT, Layout, cache_dir

NODE_NAME = "sandbox"
NODE_ADDRESS = "10.200.0.1"
POD_RANGE = "10.244.0.0/16"
SERVICE_RANGE = "10.96.0.0/16"
API_SERVICE_ADDRESS = "10.96.0.1"
# Every name under this domain leads to the gateway.
DOMAIN = "models.test"
# The other nodes and their pods have addresses in these ranges.
WORKER_RANGES = ("10.201.0.0/16", "10.245.0.0/16")

# The kubelet writes these sysctls for the whole machine, with no option not to.
HOST_SETTINGS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
)


@dataclass(frozen=True)
class Host:
    """What differs between the sandbox's nodes.

    Attributes:
        disk: The folder with the node's images, which outlives a run.
        run: The folder for the node's state, which is empty at each start.
    """

    name: str
    address: str
    pod_range: str
    cgroup: str
    disk: Path
    run: Path
    logs: Path


def first_node(layout: Layout) -> Host:
    return Host(NODE_NAME, NODE_ADDRESS, POD_RANGE, layout.name, layout.node, layout.run, layout.logs)


def worker_node(layout: Layout, number: int) -> Host:
    name = f"node-{number}"
    network = f"10.201.{number}.2", f"10.245.{number}.0/24"
    folders = layout.node / name, layout.run / name, layout.logs / name
    return Host(name, *network, f"{layout.name}/{name}", *folders)


def isolate_files(layout: Layout, host: Host) -> None:
    """Mount private copies over the folders and sysctls that the cluster's programs write to."""
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    # The kubelet and the network plugins have fixed paths under these folders.
    for fixed in ("/var/lib", "/var/log"):
        private = host.run / Path(fixed).name
        private.mkdir()
        for needed in (PROJECT, layout.checkout, cache_dir(), Path(sys.base_prefix)):
            if needed.is_relative_to(fixed):  # A build server's home folder is often under /var/lib.
                (private / needed.relative_to(fixed)).mkdir(parents=True, exist_ok=True)
                run("mount", "--bind", needed, private / needed.relative_to(fixed))
        run("mount", "--rbind", private, fixed)
    for setting in HOST_SETTINGS:
        real, copy = Path("/proc/sys", setting), Path("/run", Path(setting).name)
        if real.exists():
            copy.write_text(real.read_text())
            run("mount", "--bind", copy, real)
    # `unshare` has cut every mount off from the host; the kubelet needs them shared among themselves.
    run("mount", "--make-rshared", "/")


def isolate_network() -> None:
    """Set up the node's network, which has no link to the host and no default route.

    The relay is the only way in, and there is no way out.
    """
    socket.sethostname(NODE_NAME)
    for command in (
        "link set lo up",
        "link add node0 type bridge",
        f"address add {NODE_ADDRESS}/32 dev node0",
        "link set node0 up",
        # A node that has no power has no route of its own. Without these, a packet for it would get an error.
        *(f"route add {addresses} dev node0" for addresses in (SERVICE_RANGE, *WORKER_RANGES)),
    ):
        run(busybox.program(), "ip", *command.split())
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
