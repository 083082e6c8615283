"""A short Job that runs one command on one node. Its pod has no rights in the cluster."""

import hashlib
import math
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import MANAGED_BY, PROBE_LABEL
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.spec.accelerators import NVIDIA

CONTAINER = "probe"
# Little enough for a full node, and still what a quota insists on.
SMALL = {"requests": {"cpu": "1m", "memory": "16Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}


@dataclass(frozen=True)
class Probe:
    """One Job's worth.

    Attributes:
        purpose: A word, for its name and its label.
        key: With the node, the image and the script, it makes the name, by which a later run adopts it.
        container: Merged over the container, as `pod` is over the pod's spec.
    """

    node: Object
    purpose: str
    image: str
    script: str
    key: str = ""
    gpus: int = 0
    container: Object = field(default_factory=dict)
    pod: Object = field(default_factory=dict)

    @property
    def node_name(self) -> str:
        return str(self.node["metadata"]["name"])

    @property
    def name(self) -> str:
        parts = repr((self.node["metadata"]["uid"], self.image, self.script, self.key))
        return f"konduktor-{self.purpose}-{hashlib.sha256(parts.encode()).hexdigest()[:12]}"


def probe_job(probe: Probe, namespace: str, pull_secrets: tuple[str, ...], seconds: float) -> Object:
    """It ends after `seconds`, and goes as long after that, so a crash of ours leaves nothing for good."""
    labels = MANAGED_BY | {PROBE_LABEL: probe.purpose}
    container = {
        "name": CONTAINER,
        "image": probe.image,
        # Kubernetes would expand $(NAME), and halve $$.
        "command": ["/bin/sh", "-c", probe.script.replace("$", "$$")],
        "resources": {"limits": {NVIDIA: str(probe.gpus)} if probe.gpus else {}},
    }
    # Not nodeName: the kubelet refuses a pod whose GPUs are taken, where the scheduler lets it wait.
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [probe.node_name]}]}
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}
        },
        "tolerations": [{"operator": "Exists"}],
        "imagePullSecrets": [{"name": each} for each in pull_secrets],
        "containers": [merged(container, probe.container)],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": probe.name, "namespace": namespace, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": math.ceil(seconds),
            "ttlSecondsAfterFinished": math.ceil(seconds),
            "template": {"metadata": {"labels": labels}, "spec": pod | probe.pod},
        },
    }
