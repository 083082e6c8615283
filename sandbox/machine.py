"""Run the programs that every node has, as process 1 of that node's namespaces."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandbox import busybox, images, programs
from sandbox.cache import log, progress, run
from sandbox.components import CONTAINERD_SOCKET, Components
from sandbox.isolation import Host
from sandbox.layout import Layout
from sandbox.waiting import wait_until

GPUS = 8


class Machine:
    """Starts a node's programs as child processes, and exits if any of them does."""

    def __init__(self, layout: Layout, host: Host) -> None:
        self.layout = layout
        self.host = host
        self.components = Components(layout, host)
        self.children: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self.env = programs.environment() | {
            "KUBECONFIG": str(layout.run / "kubeconfig"),
            "HOME": str(layout.run),
        }

    def start(self, *commands: list[str], name: str = "") -> None:
        """Start each command in the background, with a log named after `name` or after its program."""
        for command in commands:
            with (self.host.logs / f"{name or command[0]}.log").open("w") as output:
                child = subprocess.Popen(
                    command, env=self.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
            self.children[child.pid] = name or command[0], child

    def wait_for(self, what: str, *command: str | Path, stdin: str = "") -> None:
        """Run `command` until it succeeds, and exit if one of the cluster's programs ends meanwhile."""

        def succeeds() -> bool:
            for name, child in list(self.children.values()):
                if child.poll() is not None:
                    self.fail(name)
            result = subprocess.run(command, env=self.env, input=stdin, capture_output=True, text=True)
            return result.returncode == 0

        wait_until(succeeds, what, every=0.2)

    def wait_for_url(self, what: str, url: str) -> None:
        self.wait_for(what, busybox.program(), "wget", "-qO-", url)

    def create(self, *objects: Mapping[str, object]) -> None:
        items = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        run("kubectl", "create", "--validate=false", "-f-", env=self.env, stdin=items)

    def create_crds(self, folder: Path) -> None:
        run("kubectl", "create", "--validate=false", f"--filename={folder}", env=self.env)
        self.wait_for(
            f"the APIs of {folder}", "kubectl", "wait", "crds", "--all", "--for=condition=Established"
        )

    def fail(self, name: str) -> None:
        """Show the end of the log of the program `name`, and exit."""
        path = self.host.logs / f"{name}.log"
        log(f"{name} has ended. The end of {path}:\n{path.read_text(errors='replace')[-2000:]}")
        os._exit(1)

    def load_images(self, tags: Sequence[str]) -> None:
        ctr = ("ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io")
        self.wait_for("containerd", *ctr, "version")
        for tag in tags:
            archive = images.archive(tag)
            # The marker is in containerd's folder, so that it is deleted whenever the images are.
            loaded = self.host.disk / "containerd" / f"loaded-{archive.parent.name}"
            if not loaded.exists():
                with progress(f"Loading the image {tag}"):
                    run(*ctr, "images", "import", archive, env=self.env)
                loaded.touch()

    def prepare_node(self) -> None:
        """Advertise fake GPUs on the node, start kube-proxy, and wait until both are ready."""
        node = f"node/{self.host.name}"
        gpus = {"nvidia.com/gpu": str(GPUS)}
        # The kubelet would copy the capacity to `allocatable` itself, but only every 10 s.
        patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        self.wait_for("the node", "kubectl", "patch", node, "--subresource=status", "-p", patch)
        self.start(self.components.proxy())
        self.wait_for("the node to be ready", "kubectl", "wait", node, "--for=condition=Ready")
        self.wait_for_url("kube-proxy", "http://127.0.0.1:10256/healthz")

    def reap(self, options: int = 0) -> int:
        """Reap one process, as process 1 must, and return its id. Exit if it was a program of the node."""
        pid, _ = os.waitpid(-1, options)
        if pid in self.children:
            self.fail(self.children[pid][0])
        return pid
