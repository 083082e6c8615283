"""A rank's pod: our defaults, then each pod_config, then the task's own keys."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_provider_konduktor.manifests import conventions, variables, volumes
from airflow_provider_konduktor.manifests.conventions import CONTAINER, HOME, Object
from airflow_provider_konduktor.manifests.merge import merged
from airflow_provider_konduktor.manifests.placement.affinity import Placement
from airflow_provider_konduktor.manifests.resources import (
    add_gpu_defaults,
    asked_resources,
    drop_lower_limits,
)
from airflow_provider_konduktor.spec.config import IGNORED_ACCOUNTS, NO_ACCOUNT
from airflow_provider_konduktor.spec.load import LoadedTask
from airflow_provider_konduktor.spec.patches import HELPER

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
GRACE = "terminationGracePeriodSeconds"
GRACE_SECONDS = 300
# The entrypoint ends a save that overruns by itself, since a SIGKILL would count as the job's own failure.
LAST_WORD_SECONDS = 10


@dataclass(frozen=True)
class Site:
    """What the connection and Airflow add to a task's pods and objects."""

    pull_secrets: tuple[str, ...] = ()
    helper_image: str = conventions.HELPER_IMAGE
    variables: Mapping[str, str] = field(default_factory=dict)
    installation: str | None = None


def pod_spec(
    loaded: LoadedTask, name: str, site: Site, placement: Placement | None
) -> tuple[Object, list[str]]:
    """The pod, and what the task log should say about choices that the file did not make."""
    task, device = loaded.task, placement.resource if placement else None
    pod = copy.deepcopy(
        merged(_defaults(loaded, name, site, device), *_patches(loaded), _asked(loaded, device))
    )
    notes = _make_sidecars(pod)
    [main] = pod["containers"]
    drop_lower_limits(main["resources"], task.resources)
    if placement and (gpus := task.resources.accelerators):
        notes += add_gpu_defaults(main["resources"], gpus.count)
        placement.apply(pod)
    _settle_helper(pod, needed=bool(task.workdir or task.gang_size > 1))
    if not (pod.get("serviceAccountName") or pod.get("serviceAccount")):
        pod.setdefault("automountServiceAccountToken", False)
    if pod.get("hostNetwork"):  # The node's own DNS does not know the barrier's Service.
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    grace = task.resources.job_config.grace_seconds or max(pod[GRACE] - LAST_WORD_SECONDS, pod[GRACE] // 2, 1)
    main["env"] += variables.for_entrypoint(loaded, name, grace, 1 + len(pod.get("initContainers", ())))
    return pod, notes


def _defaults(loaded: LoadedTask, name: str, site: Site, device: str | None) -> Object:
    task, mounted = loaded.task, volumes.own_volumes(loaded.task, name)
    container = {
        "name": CONTAINER,
        "image": task.resources.image_id,
        "command": ["/bin/sh", f"{HOME}/job/entrypoint.sh"],
        "env": variables.environment(task, name, site.variables),
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in mounted.items()],
        "terminationMessagePath": variables.REPORT_PATH,
    }
    if task.workdir:
        container["workingDir"] = f"{HOME}/workdir"
    helper = {
        "name": HELPER,
        "image": site.helper_image,
        "command": ["/bin/sh", "-c", COPY_TOOLS],
        "securityContext": HELPER_SECURITY,
        "volumeMounts": [{"name": "konduktor-state", "mountPath": f"{HOME}/state"}],
    }
    spec: Object = {
        "restartPolicy": "Never",
        GRACE: GRACE_SECONDS + LAST_WORD_SECONDS,
        # A sweep has a Service for each job, and each would add variables to every pod.
        "enableServiceLinks": False,
        "initContainers": [helper],
        "containers": [container],
        "volumes": list(mounted.values()),
    }
    if site.pull_secrets:
        spec["imagePullSecrets"] = [{"name": each} for each in site.pull_secrets]
    if gpus := task.resources.accelerators:
        spec["tolerations"] = [
            {"key": device, "operator": "Exists"},
            *(
                {"key": "trainy.ai/accelerator-profile", "value": each, "effect": "NoSchedule"}
                for each in gpus.profiles
            ),
        ]
    return spec


def _patches(loaded: LoadedTask) -> list[Object]:
    patches = []
    for layer in loaded.layers.each:
        if (account := layer.remote_identity) and account not in IGNORED_ACCOUNTS:
            patches.append({"serviceAccountName": None if account == NO_ACCOUNT else account})
        patches.append(layer.pod_config.get("spec", {}))
    return patches


def _asked(loaded: LoadedTask, device: str | None) -> Object:
    task, resources = loaded.task, loaded.task.resources
    grace = resources.job_config.grace_seconds
    container = {
        "name": CONTAINER,
        "image": resources.image_id,
        "env": [variables.literal(*each) for each in task.envs.items()],
        "resources": asked_resources(resources, device),
        "ports": [{"containerPort": port} for port in resources.ports],
        "volumeMounts": volumes.claim_mounts(task),
    }
    spec = {
        "containers": [{key: value for key, value in container.items() if value}],
        "volumes": volumes.claim_volumes(task),
        "priorityClassName": resources.priority_class,
        GRACE: grace and grace + LAST_WORD_SECONDS,
    }
    return {key: value for key, value in spec.items() if value}


def _make_sidecars(pod: Object) -> list[str]:
    """A pod lasts as long as its plain containers, so one that never ended would hold the GPUs for ever."""
    main, *others = pod["containers"]
    pod["containers"] = [main]
    pod["initContainers"] += [each | {"restartPolicy": "Always"} for each in others]
    return [
        f"The container {each['name']} runs as a sidecar, and is stopped when run ends." for each in others
    ]


def _settle_helper(pod: Object, needed: bool) -> None:
    # The task's own amounts cost nothing more, satisfy a quota, and keep the pod's quality of service.
    amounts = {
        bound: {
            key: amount
            for key, amount in pod["containers"][0]["resources"][bound].items()
            if key in ("cpu", "memory")
        }
        for bound in ("requests", "limits")
    }
    pod["initContainers"] = [
        {"resources": amounts} | each if each["name"] == HELPER else each
        for each in pod["initContainers"]
        if needed or each["name"] != HELPER
    ]
    if not pod["initContainers"]:
        del pod["initContainers"]
