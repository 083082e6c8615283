"""Boot a further node of the cluster, as process 1 of that node's namespaces. `workers` starts this."""

import socket
import sys
from pathlib import Path

from sandbox import isolation
from sandbox.cache import run
from sandbox.layout import Layout
from sandbox.machine import Machine


def main(checkout: str, number: str, *tags: str) -> None:
    layout = Layout(Path(checkout))
    host = isolation.worker_node(layout, int(number))
    isolation.isolate_files(layout, host)
    socket.sethostname(host.name)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    machine = Machine(layout, host)
    machine.wait_for("the node's link", "ip", "link", "show", "eth0")
    commands = f"""
        link set lo up
        address add {host.address}/24 dev eth0
        link set eth0 up
        route add default via 10.201.{number}.1
    """
    run("ip", "-batch", "-", env=machine.env, stdin=commands)
    machine.start(machine.components.containerd())
    machine.load_images(tags)
    machine.start(machine.components.kubelet())
    machine.wait_for_url("the kubelet", "http://127.0.0.1:10248/healthz")
    machine.prepare_node()
    (host.run / "ready").touch()
    while True:
        machine.reap()


if __name__ == "__main__":
    main(*sys.argv[1:])
