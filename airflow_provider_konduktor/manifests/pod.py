"""A rank's pod."""

import copy
from collections.abc import Mapping

from airflow_provider_konduktor.manifests import conventions
from airflow_provider_konduktor.manifests.conventions import HOME, Object
from airflow_provider_konduktor.manifests.resources import container_resources
from airflow_provider_konduktor.manifests.variables import REPORT_PATH, environment
from airflow_provider_konduktor.spec.task import Task

TOOLS = f"{HOME}/state/tools"
COPY_TOOLS = f"mkdir -p {TOOLS} && cp /bin/busybox {TOOLS} && {TOOLS}/busybox --install -s {TOOLS}"
# Enough for the `restricted` Pod Security level, whatever the task's own container does.
HELPER_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": 65534,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# The entrypoint ends a save that overruns by itself, since a SIGKILL would count as the job's own failure.
LAST_WORD_SECONDS = 10
DO_NOT_EVICT = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


def pod_spec(task: Task, name: str, helper_image: str, context: Mapping[str, str]) -> Object:
    volumes = _volumes(task, name)
    container = {
        "name": conventions.CONTAINER,
        "image": task.resources.image_id,
        "command": ["/bin/sh", f"{HOME}/job/entrypoint.sh"],
        "env": environment(task, name, context),
        "resources": container_resources(task.resources),
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
        "terminationMessagePath": REPORT_PATH,
    }
    if task.workdir:
        container["workingDir"] = f"{HOME}/workdir"
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": task.resources.job_config.grace_seconds + LAST_WORD_SECONDS,
        "automountServiceAccountToken": False,
        # A sweep has a Service for each job, and each would add variables to every pod.
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": list(volumes.values()),
    }
    if task.workdir or task.gang_size > 1:
        spec["initContainers"] = [_helper(task, helper_image)]
    if gpus := task.resources.accelerators:
        spec["tolerations"] = [
            {"key": gpus.resource, "operator": "Exists"},
            {"key": "trainy.ai/accelerator-profile", "value": gpus.profile, "effect": "NoSchedule"},
        ]
    return spec


def _volumes(task: Task, name: str) -> dict[str, Object]:
    """Each volume, by where it is mounted. Empty ones are writable by any user."""
    volumes: dict[str, Object] = {
        f"{HOME}/job": {"name": "konduktor-job", "secret": {"secretName": conventions.scripts_secret(name)}},
        f"{HOME}/state": {"name": "konduktor-state", "emptyDir": {}},
        conventions.OUTPUT_DIR: {"name": "konduktor-output", "emptyDir": {}},
        "/dev/shm": {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
    }
    if task.workdir:
        packed = {"secretName": conventions.workdir_secret(name)}
        volumes[f"{HOME}/files"] = {"name": "konduktor-files", "secret": packed}
        volumes[f"{HOME}/workdir"] = {"name": "konduktor-workdir", "emptyDir": {}}
    return volumes


def _helper(task: Task, image: str) -> Object:
    # The task's own amounts cost nothing more, satisfy a quota, and keep the pod's quality of service.
    resources = {
        bound: {key: amount for key, amount in amounts.items() if key in ("cpu", "memory")}
        for bound, amounts in container_resources(task.resources).items()
    }
    return {
        "name": "konduktor-tools",
        "image": image,
        "command": ["/bin/sh", "-c", COPY_TOOLS],
        "resources": resources,
        "securityContext": copy.deepcopy(HELPER_SECURITY),
        "volumeMounts": [{"name": "konduktor-state", "mountPath": f"{HOME}/state"}],
    }
