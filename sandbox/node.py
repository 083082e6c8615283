"""Boot the cluster, as process 1 of the sandbox's namespaces.

When this process exits, the kernel kills every other process in its PID namespace, so nothing is left
running.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from sandbox import buckets, busybox, certificates, controllers, images, isolation, log_store, programs, relay
from sandbox.cache import log, progress, run
from sandbox.components import API_PORT, CONTAINERD_SOCKET, JOBSET_PORT, KUEUE_PORT, Components, health_port
from sandbox.layout import Layout
from sandbox.waiting import wait_until

GPUS = 8
KUEUE_GROUPS = ("kueue.x-k8s.io", "jobset.x-k8s.io")
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# A controller's webhooks see an object of a built-in kind only if the object has all of these labels.
WEBHOOK_LABELS = {
    "jobset": {"pods": ["jobset.sigs.k8s.io/jobset-name"]},
    "kueue": {"pods": [QUEUE_LABEL, "pod-template-hash"], "deployments": [QUEUE_LABEL]},
}


class Node:
    """Starts the cluster's programs as child processes, and exits if any of them does."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.components = Components(layout)
        self.children: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        runtime = programs.runtime() / "usr"
        libraries = runtime / "lib" / "x86_64-linux-gnu"
        path = [programs.kubernetes() / "bin", controllers.jobset(), runtime / "bin", runtime / "sbin"]
        self.env = {
            "PATH": os.pathsep.join([*map(str, path), "/usr/sbin:/usr/bin:/sbin:/bin"]),
            "LD_LIBRARY_PATH": str(libraries),
            "XTABLES_LIBDIR": str(libraries / "xtables"),
            "KUBECONFIG": str(layout.run / "kubeconfig"),
            "HOME": str(layout.run),
            "GOGC": "300",  # On two cores, time is scarcer than memory.
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
        }

    def boot(self, tags: list[str]) -> None:
        """Start the cluster, and load the images `tags` into it.

        With no images, only the control plane starts, so no pod runs.
        """
        components = self.components
        if not tags:
            self.start(components.etcd(), components.api_server())
            self.wait_for("the API server", "kubectl", "get", "--raw=/readyz")
            self.start(components.controller_manager(), components.scheduler())
            self.install_jobset()
            self.wait_for("the controller manager", "kubectl", "get", "serviceaccount", "default")
            return
        self.start(components.etcd(), components.containerd(), components.api_server())
        with ThreadPoolExecutor() as pool:
            loading = pool.submit(self.load_images, tags)
            self.wait_for("the API server", "kubectl", "get", "--raw=/readyz")
            self.start(components.controller_manager(), components.scheduler())
            self.start(components.kubelet(), components.dns())
            self.install_jobset()
            self.prepare_node()
            self.wait_for_url("CoreDNS", "http://127.0.0.1:8181/ready")
            self.wait_for("the controller manager", "kubectl", "get", "serviceaccount", "default")
            loading.result()

    def start(self, *commands: list[str], name: str = "") -> None:
        """Start each command in the background, with a log named after `name` or after its program."""
        for command in commands:
            with (self.layout.logs / f"{name or command[0]}.log").open("w") as output:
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

    def fail(self, name: str) -> None:
        """Show the end of the log of the program `name`, and exit."""
        path = self.layout.logs / f"{name}.log"
        log(f"{name} has ended. The end of {path}:\n{path.read_text(errors='replace')[-2000:]}")
        os._exit(1)

    def load_images(self, tags: list[str]) -> None:
        ctr = ("ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io")
        self.wait_for("containerd", *ctr, "version")
        for tag in tags:
            archive = images.archive(tag)
            # The marker is in containerd's folder, so that it is deleted whenever the images are.
            loaded = self.layout.node / "containerd" / f"loaded-{archive.parent.name}"
            if not loaded.exists():
                with progress(f"Loading the image {tag}"):
                    run(*ctr, "images", "import", archive, env=self.env)
                loaded.touch()

    def install_controller(self, name: str, folder: Path, command: list[str], port: int) -> None:
        """Create a controller's CRDs, start it, and register its webhooks."""
        manifests = folder / "components"
        crds = f"--filename={manifests}/crd/bases"
        run("kubectl", "create", "--validate=false", crds, env=self.env)
        self.wait_for(f"{name}'s API", "kubectl", "wait", crds, "--for=condition=Established")
        self.start(command, name=name)
        # A webhook that does not answer yet would refuse the JobSets of a sandbox that is in use.
        self.wait_for_url(name, f"http://127.0.0.1:{health_port(port)}/readyz")
        configurations = list(yaml.safe_load_all((manifests / "webhook" / "manifests.yaml").read_text()))
        for configuration in configurations:
            configuration["metadata"]["name"] = name
            webhooks = []
            for hook in configuration["webhooks"]:
                rule = hook["rules"][0]
                labels = WEBHOOK_LABELS[name].get(rule["resources"][0])
                # Kueue also has webhooks for other kinds of job, which it does not manage here.
                if labels or rule["apiGroups"][0] in KUEUE_GROUPS:
                    webhooks.append(self.local_webhook(hook, port, labels))
            configuration["webhooks"] = webhooks
        objects = yaml.safe_dump_all(configurations)
        run("kubectl", "create", "--validate=false", "-f-", env=self.env, stdin=objects)

    def local_webhook(self, hook: dict[str, Any], port: int, labels: list[str] | None) -> dict[str, Any]:
        """Point a webhook at a port on loopback, and limit it to objects that have `labels`."""
        hook["clientConfig"] = {
            "url": f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}",
            "caBundle": certificates.encoded(self.layout.run / "ca.crt"),
        }
        if labels:
            terms = [{"key": label, "operator": "Exists"} for label in labels]
            hook["objectSelector"] = {"matchExpressions": terms}
        return hook

    def wait_for_default(self, what: str, field: str, labels: dict[str, str]) -> None:
        """Wait until a mutating webhook fills in `field` of a JobSet that has `labels`."""
        metadata = {"name": "trial", "labels": labels}
        jobset = {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": metadata,
            "spec": {},
        }
        create = f"kubectl create --validate=false --dry-run=server -ojson -f- | grep -q {field}"
        self.wait_for(what, "sh", "-c", create, stdin=json.dumps(jobset))

    def install_jobset(self) -> None:
        self.install_controller("jobset", controllers.jobset(), self.components.jobset(), JOBSET_PORT)
        self.wait_for_default("JobSet's webhooks", "successPolicy", {})

    def install_kueue(self) -> None:
        self.install_controller("kueue", controllers.kueue(), self.components.kueue(), KUEUE_PORT)
        self.wait_for_default("Kueue's webhooks", "suspend", {QUEUE_LABEL: "trial"})

    def install_s3(self) -> None:
        for name, command in buckets.s3_commands(self.layout).items():
            self.start(command, name=name)
        wait_until(buckets.make_s3_buckets, "SeaweedFS", every=0.2)
        self.wait_for_url("S3", f"http://127.0.0.1:{buckets.S3_PORT}/public")

    def install_gcs(self) -> None:
        self.start(buckets.gcs_command(self.layout), name="gcs")
        url = f"http://127.0.0.1:{buckets.Buckets.of(self.layout).gcs_port}/storage/v1/b/{buckets.BUCKET}"
        self.wait_for_url("fake-gcs-server", url)

    def install_logs(self) -> None:
        self.start(log_store.store_command(self.layout), name="victoria-logs")
        self.wait_for_url("VictoriaLogs", f"http://127.0.0.1:{log_store.PORT}/health")
        self.start(log_store.collector_command(self.layout), name="vlagent")
        self.wait_for("its pod", "kubectl", "apply", "--validate=false", "-f-", stdin=log_store.manifests())
        self.wait_for("its Service", "kubectl", "get", f"--raw={log_store.PROXY_PATH}/health")

    def prepare_node(self) -> None:
        """Advertise fake GPUs on the node, start kube-proxy, and wait until both are ready."""
        node = f"node/{isolation.NODE_NAME}"
        gpus = {"nvidia.com/gpu": str(GPUS)}
        # The kubelet would copy the capacity to `allocatable` itself, but only every 10 s.
        patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        self.wait_for("the node", "kubectl", "patch", node, "--subresource=status", "-p", patch)
        self.start(self.components.proxy())
        self.wait_for("the node to be ready", "kubectl", "wait", node, "--for=condition=Ready")
        self.wait_for_url("kube-proxy", "http://127.0.0.1:10256/healthz")

    def serve(self) -> None:
        """Reap orphans, as process 1 must, and start add-ons on request, until a cluster program exits."""
        addons = {
            "s3": self.install_s3,
            "gcs": self.install_gcs,
            "kueue": self.install_kueue,
            "logs": self.install_logs,
        }
        while True:
            pid, _ = os.waitpid(-1, os.WNOHANG)
            if pid in self.children:
                self.fail(self.children[pid][0])
            for addon, install in addons.items():
                if self.layout.request_file(addon).exists() and not self.layout.ready_file(addon).exists():
                    install()
                    self.layout.ready_file(addon).touch()
            if not pid:
                time.sleep(0.2)


def _exit_with_keeper() -> None:
    os.read(0, 1)
    os._exit(0)


def main(checkout: str, listener_fds: str, *tags: str) -> None:
    threading.Thread(target=_exit_with_keeper, daemon=True).start()
    layout = Layout(Path(checkout))
    listener, log_listener, *bucket_listeners = (
        socket.socket(fileno=int(fd)) for fd in listener_fds.split(",")
    )
    isolation.isolate_files(layout)
    isolation.isolate_network()
    addresses = ["127.0.0.1", isolation.NODE_ADDRESS, isolation.API_SERVICE_ADDRESS]
    certificates.write_certificates(layout.run, addresses)
    certificates.write_kubeconfig(layout.run / "kubeconfig", layout.run, API_PORT)
    certificates.write_kubeconfig(layout.kubeconfig, layout.run, listener.getsockname()[1])
    relay.start(listener, API_PORT)
    buckets.open_ports(layout, bucket_listeners)
    log_store.open_port(layout, log_listener)
    node = Node(layout)
    node.boot(list(tags))
    layout.ready.touch()
    node.serve()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
        os._exit(1)
