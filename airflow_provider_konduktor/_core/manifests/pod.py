"""A rank's pod: our defaults, then each pod_config, then the task's own keys."""

import copy
from collections.abc import Mapping

from airflow_provider_konduktor._core.manifests import variables, volumes
from airflow_provider_konduktor._core.manifests.bucket_mounts import lend_credentials
from airflow_provider_konduktor._core.manifests.conventions import CONTAINER, HOME, Object
from airflow_provider_konduktor._core.manifests.files import PLACES, add_places
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.manifests.parts import UNPRIVILEGED, Part, own_mount
from airflow_provider_konduktor._core.manifests.placement.affinity import Placement
from airflow_provider_konduktor._core.manifests.resources import (
    add_gpu_defaults,
    asked_resources,
    drop_lower_limits,
)
from airflow_provider_konduktor._core.manifests.unsaved import NO_BUCKET, loses_outputs
from airflow_provider_konduktor._core.spec.config import IGNORED_ACCOUNTS, NO_ACCOUNT
from airflow_provider_konduktor._core.spec.files import WORKDIR
from airflow_provider_konduktor._core.spec.load import LoadedTask
from airflow_provider_konduktor._core.spec.patches import HELPER, MOUNTS, OUR_CONTAINERS, TAILSCALE

TOOLS = f"{HOME}/state/tools"
COPY_TOOLS = f"mkdir -p {TOOLS} && cp /bin/busybox {TOOLS} && {TOOLS}/busybox --install -s {TOOLS}"
SIDECAR = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "2", "memory": "2Gi"}}
GRACE = "terminationGracePeriodSeconds"
GRACE_SECONDS = 300
# The entrypoint ends a save that overruns by itself, since a SIGKILL would count as the job's own failure.
LAST_WORD_SECONDS = 10


def pod_spec(
    loaded: LoadedTask,
    identity: Identity,
    installation: InstallationSettings,
    placement: Placement | None,
    part: Part,
    own_variables: Mapping[str, object],
) -> tuple[Object, list[str]]:
    """The pod, and what the task log should say about choices that the file did not make."""
    task, device = loaded.task, placement.resource if placement else None
    added = {"volumeMounts": part.mounts, "name": CONTAINER}
    layers = (
        {"initContainers": part.containers, "containers": [added], "volumes": part.volumes},
        *_patches(loaded),
        _asked(loaded, device, own_variables),
    )
    pod = copy.deepcopy(merged(_defaults(loaded, identity, installation, device, part), *layers))
    notes = _make_sidecars(pod)
    [main] = pod["containers"]
    drop_lower_limits(main["resources"], task.resources)
    if placement and (gpus := task.resources.accelerators):
        notes += add_gpu_defaults(main["resources"], gpus.count)
        placement.apply(pod)
    needed = {each["name"] for each in part.containers} | (
        {HELPER} if part.scripts or task.gang_size > 1 else set()
    )
    pod["initContainers"] = [
        each for each in pod["initContainers"] if each["name"] in needed or each["name"] not in OUR_CONTAINERS
    ]
    lend_credentials(pod)
    add_places(pod, loaded)
    _give_amounts(pod)
    if not (pod.get("serviceAccountName") or pod.get("serviceAccount")):
        pod.setdefault("automountServiceAccountToken", False)
    if pod.get("hostNetwork"):  # The node's own DNS does not know the barrier's Service.
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    grace = task.resources.job_config.grace_seconds or max(pod[GRACE] - LAST_WORD_SECONDS, pod[GRACE] // 2, 1)
    main["env"] += variables.for_entrypoint(
        loaded, identity.name, grace, 1 + len(pod.get("initContainers", ()))
    )
    if loses_outputs(loaded, pod):
        main["env"] += variables.entries({NO_BUCKET: "yes"})
    return pod, notes


def _defaults(
    loaded: LoadedTask, identity: Identity, installation: InstallationSettings, device: str | None, part: Part
) -> Object:
    task, mounted = loaded.task, volumes.own_volumes(identity.name, part.key_files)
    container = {
        "name": CONTAINER,
        "image": task.resources.image_id,
        "command": ["/bin/sh", f"{HOME}/job/entrypoint.sh"],
        "env": variables.environment(task, identity, {**installation.variables, **part.variables}),
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in mounted.items()],
        "terminationMessagePath": variables.REPORT_PATH,
    }
    if loaded.has_workdir:
        container["workingDir"] = WORKDIR
    helper = {
        "name": HELPER,
        "image": installation.helper_image,
        "command": ["/bin/sh", "-c", COPY_TOOLS],
        "securityContext": UNPRIVILEGED,
        "volumeMounts": [own_mount("state")],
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
    if installation.pull_secrets:
        spec["imagePullSecrets"] = [{"name": each} for each in installation.pull_secrets]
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


def _asked(loaded: LoadedTask, device: str | None, own_variables: Mapping[str, object]) -> Object:
    task, resources = loaded.task, loaded.task.resources
    grace = resources.job_config.grace_seconds
    container = {
        "name": CONTAINER,
        "image": resources.image_id,
        "env": variables.entries(own_variables),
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


def _give_amounts(pod: Object) -> None:
    # The task's own amounts cost nothing more, satisfy a quota, and keep the pod's quality of service.
    amounts = {
        bound: {
            key: amount
            for key, amount in pod["containers"][0]["resources"][bound].items()
            if key in ("cpu", "memory")
        }
        for bound in ("requests", "limits")
    }
    # A sidecar's are added to the task's, so it sets only those kinds that the task does.
    little = {bound: {key: SIDECAR[bound][key] for key in keys} for bound, keys in amounts.items()}
    for each in pod["initContainers"]:
        if each["name"] in (*OUR_CONTAINERS, PLACES):
            each.setdefault("resources", little if each["name"] in (MOUNTS, TAILSCALE) else amounts)
    if not pod["initContainers"]:
        del pod["initContainers"]
