"""Tests how a sandbox starts, stops and is isolated.

Tests that stop a sandbox start that of a second checkout, beside the one that the other tests use.
"""

import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from sandbox import cgroups, gateway, isolation, lifecycle, log_store
from sandbox.buckets import Buckets
from sandbox.layout import PROJECT, Layout
from sandbox.waiting import wait_until
from tests.support.kube import Kube

pytestmark = pytest.mark.slow

OWNER = """
import pathlib, signal, sys
from sandbox import images, layout, lifecycle
# As in a terminal. Tests that a shell started in the background inherit an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
checkout = layout.Layout(pathlib.Path(sys.argv[1]))
with lifecycle.running(checkout, [images.PAUSE, "busybox:1.37"], keep=sys.argv[2] == "keep"):
    print("up", flush=True)
    sys.stdin.read()
"""


def host():
    return {
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "interfaces": sorted(psutil.net_if_addrs()),
        "settings": [Path("/proc/sys", name).read_text() for name in isolation.HOST_SETTINGS],
    }


@pytest.fixture(scope="module")
def layout(sandbox, tmp_path_factory):
    layout = Layout(tmp_path_factory.mktemp("checkout"))
    yield layout
    lifecycle.down(layout)
    shutil.rmtree(layout.node)


def start(layout, lifetime="tied"):
    command = [sys.executable, "-c", OWNER, layout.checkout, lifetime]
    return subprocess.Popen(command, cwd=PROJECT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def keeper_with_a_pod(layout, owner):
    assert owner.stdout.readline() == "up\n"
    kube = Kube(layout.kubeconfig)
    kube("run", "sleeper", "--image=busybox:1.37", "--", "sleep", "12345")
    kube("wait", "pod/sleeper", "--for=condition=Ready", "--timeout=120s")
    keeper = psutil.Process(int(layout.lock.read_text()))
    processes = [keeper, *keeper.children(recursive=True)]
    assert {"kubelet", "sleep"} <= {name for process in processes if (name := name_of(process))}
    return keeper, processes


def name_of(process):
    """Return the name of the process, or None if it has ended."""
    try:
        return process.name() if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else None
    except psutil.NoSuchProcess:
        return None


def cgroups_left(layout):
    return [folder for folder in cgroups.folders(layout.name) if folder.exists()]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "a crash"])
def test_a_sandbox_leaves_nothing_behind_and_does_not_disturb_another_sandbox(layout, sandbox, ending):
    before = host()
    with start(layout) as owner:
        _, processes = keeper_with_a_pod(layout, owner)
        assert host() == before
        assert "sleeper" not in sandbox.names("pods")
        owner.send_signal(ending)
        wait_until(lambda: not any(map(name_of, processes)), "every process to end")
    assert (host(), cgroups_left(layout), layout.run.exists()) == (before, [], False)
    assert sandbox.names("nodes") == ["sandbox"]


def test_killing_the_keeper_ends_every_process_and_the_next_start_and_down_clean_up(layout):
    with start(layout, "keep") as owner:
        keeper, processes = keeper_with_a_pod(layout, owner)
    assert name_of(keeper), "a kept sandbox outlives the command that started it"
    keeper.kill()
    wait_until(lambda: not any(map(name_of, processes)), "every process to end")
    with start(layout, "keep") as owner:
        _, processes = keeper_with_a_pod(layout, owner)
    lifecycle.down(layout)
    wait_until(lambda: not any(map(name_of, processes)), "every process to end")
    assert cgroups_left(layout) == []


def test_the_sandbox_has_no_route_out_and_listens_only_on_the_hosts_loopback(sandbox):
    keeper = psutil.Process(int(Layout().lock.read_text()))
    children = keeper.children(recursive=True)
    node = next(process for process in children if name_of(process) == "kubelet")
    routes = [line.split() for line in Path(f"/proc/{node.pid}/net/route").read_text().splitlines()[1:]]
    assert routes
    # There must be no default route and no gateway, and each route must lead to one of the node's bridges.
    assert all(row[0] in ("node0", "cni0") and int(row[1], 16) and not int(row[2], 16) for row in routes)
    ours = {process.pid for process in (keeper, *children)}
    listening = {
        each.laddr for each in psutil.net_connections() if each.pid in ours and each.status == "LISTEN"
    }
    api, stores = urlsplit(sandbox.config()["clusters"][0]["cluster"]["server"]), Buckets.of(Layout())
    logs = urlsplit(log_store.url(Layout()))
    ports = (api.port, stores.s3_port, stores.gcs_port, stores.token_port, logs.port)
    ports += tuple(gateway.host_port(Layout(), listener) for listener in gateway.PORTS)
    assert listening == {("127.0.0.1", port) for port in ports}


def test_the_sandbox_node_offers_8_gpus(sandbox):
    assert sandbox.get("nodes")[0]["status"]["allocatable"]["nvidia.com/gpu"] == "8"


def test_the_s3_gateway_reaches_its_master_without_the_redirect_that_can_cause_a_busy_loop(s3):
    log = (Layout().logs / "s3.log").read_text()
    assert ".s3 masterClient gRPC stream established" in log
    assert "redirected to leader" not in log
