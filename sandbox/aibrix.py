"""Run AIBrix's controller manager, with only its pod autoscaler on."""

from pathlib import Path

from sandbox import controllers
from sandbox.machine import Machine

AIBRIX = "github.com/vllm-project/aibrix@v0.7.0"
# The release of this JSON library that AIBrix asks for does not compile with Go 1.26.
UPGRADES = ("github.com/bytedance/sonic@v1.15.0",)
HEALTH_ADDRESS = "127.0.0.1:8446"


def aibrix() -> Path:
    """Return a folder with AIBrix's program, `controllers`, and the PodAutoscaler's CRD in `crds`."""
    return controllers.from_module(
        "aibrix", AIBRIX, "cmd/controllers", crds="config/crd/autoscaling", upgrades=UPGRADES
    )


def start(node: Machine) -> None:
    node.create_crds(aibrix() / "crds")
    command = [
        str(aibrix() / "controllers"),
        f"--kubeconfig={node.layout.run}/kubeconfig",
        "--controllers=pod-autoscaler-controller",
        "--disable-webhook",
        "--metrics-bind-address=0",
        f"--health-probe-bind-address={HEALTH_ADDRESS}",
    ]
    node.start(command, name="aibrix")
    node.wait_for_url("AIBrix", f"http://{HEALTH_ADDRESS}/readyz")
