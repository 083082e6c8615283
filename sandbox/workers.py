"""Add nodes to a running sandbox, and cut their power or their network.

Each node has its own kubelet, containerd, kube-proxy and network. A veth pair joins it to the first node,
which routes between all of them. Its processes are inside the first node's PID namespace, so they end with
the sandbox.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil

from sandbox import SandboxError, cgroups, isolation, programs
from sandbox.cache import progress, run
from sandbox.layout import PROJECT, Layout
from sandbox.support import NAMESPACES
from sandbox.waiting import wait_until


class Worker:
    """One node, named `node-<number>`, which has no power at first. It gets the images `tags`."""

    def __init__(self, layout: Layout, number: int, tags: Sequence[str]) -> None:
        self._layout = layout
        self._number = number
        self._tags = tags
        self._host = isolation.worker_node(layout, number)
        self._process: subprocess.Popen[bytes] | None = None
        self._rules: list[str] = []
        self.name = self._host.name

    @property
    def has_power(self) -> bool:
        return self._process is not None

    def power_on(self) -> None:
        """Boot the node, and wait until it is ready. After a power cut, its containers do not come back."""
        host, layout = self._host, self._layout
        self.reconnect()
        shutil.rmtree(host.run, ignore_errors=True)
        for folder in (host.run, host.disk, host.logs):
            folder.mkdir(exist_ok=True)
        cgroups.remove(host.cgroup)
        cgroups.create(host.cgroup)
        boot = [sys.executable, "-m", "sandbox.worker_node", str(layout.checkout), str(self._number)]
        command = ["nsenter", f"--target={self._first_node()}", "--pid", "unshare", *NAMESPACES, *boot]
        with (host.logs / "node.log").open("w") as log:
            self._process = process = subprocess.Popen(
                [*command, *self._tags],
                cwd=PROJECT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        links = f"""
            link add {self.name} type veth peer name eth0 netns {_process_1(process.pid).pid}
            address add 10.201.{self._number}.1/24 dev {self.name}
            link set {self.name} up
            route add {host.pod_range} via {host.address}
        """
        self._on_first_node("ip", "-batch", "-", stdin=links)

        def is_ready() -> bool:
            if process.poll() is not None:
                raise SandboxError(f"{self.name} did not start. Its logs are in {host.logs}.")
            return (host.run / "ready").exists()

        wait_until(is_ready, f"{self.name} to start", seconds=600)

    def cut_power(self) -> None:
        """End every process of the node at once. As with a real machine, no connection is closed."""
        assert self._process
        self.partition()
        self._on_first_node("ip", "link", "delete", self.name)
        _process_1(self._process.pid).kill()
        self._process.wait()
        self._process = None

    def partition(self, except_port: int | None = None) -> None:
        """Drop every packet to and from the node and its pods, which keep running.

        With `except_port`, they can still reach that TCP port of the first node, such as a bucket's.
        """
        self.reconnect()
        for addresses in (self._host.address, self._host.pod_range):
            # In this table and these chains, a packet for a Service already has the address of its pod.
            for chain, side, port in (
                ("PREROUTING", "source", "dport"),
                ("POSTROUTING", "destination", "sport"),
            ):
                if except_port:
                    self._rules.append(
                        f"{chain} --{side} {addresses} -p tcp --{port} {except_port} -j ACCEPT"
                    )
                self._rules.append(f"{chain} --{side} {addresses} -j DROP")
        self._change_rules("-A")

    def reconnect(self) -> None:
        if self._rules:
            self._change_rules("-D")
            self._rules = []

    def remove(self) -> None:
        """Switch the node off, and delete its Node object."""
        if self.has_power:
            self.cut_power()
        self.reconnect()
        kubeconfig = f"--kubeconfig={self._layout.run}/kubeconfig"
        # With no HOME, kubectl would keep its cache in the current folder.
        cache = f"--cache-dir={self._layout.run}/.kube/cache"
        self._on_first_node("kubectl", kubeconfig, cache, "delete", "node", self.name, "--ignore-not-found")

    def _change_rules(self, action: str) -> None:
        lines = ["*mangle", *(f"{action} {rule}" for rule in self._rules), "COMMIT", ""]
        self._on_first_node("iptables-restore", "--noflush", stdin="\n".join(lines))

    def _on_first_node(self, *command: str, stdin: str = "") -> None:
        enter = ("nsenter", f"--target={self._first_node()}", "--net")
        run(*enter, *command, env=programs.environment(), stdin=stdin)

    def _first_node(self) -> int:
        return first_node_pid(self._layout)


def first_node_pid(layout: Layout) -> int:
    """Return a process whose namespaces are those of the sandbox's first node."""
    return int(_process_1(int(layout.lock.read_text())).pid)


def _process_1(ancestor: int) -> psutil.Process:
    """Return the process that `unshare` has started, when `unshare` is a child of the process `ancestor`."""

    def find() -> psutil.Process | None:
        grandchildren = (each for child in psutil.Process(ancestor).children() for each in child.children())
        return next(grandchildren, None)

    return wait_until(find, "a node's first process", every=0.02)


@contextmanager
def added(layout: Layout, tags: Sequence[str]) -> Iterator[None]:
    """Give the sandbox a second node for the duration of the block."""
    worker = Worker(layout, 1, tags)
    try:
        with progress("Starting a second node"):
            worker.power_on()
        yield
    finally:
        worker.remove()
