"""Find the storage that a job's pod on a cut-off node could still damage.

The provider's own checkpoints and outputs are fenced by attempt. Nothing can fence a user's volume, so the
next attempt must not start until the old pod is known to have ended.
"""

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import WAIT_FOR_LOST_ANNOTATION
from airflow_provider_konduktor._core.spec.patches import MOUNTS

PRIVATE_KINDS = {"emptyDir", "ephemeral", "secret", "configMap", "downwardAPI", "projected", "image"}
# Any other hostPath may be a network file system that every node mounts.
NODE_FOLDERS = (
    "/dev/",
    "/etc/",
    "/home/kubernetes/",
    "/lib/",
    "/proc/",
    "/run/",
    "/sys/",
    "/usr/",
    "/var/run/",
)


def claims_deleted_with(jobset: Object) -> bool:
    """Return whether deleting the JobSet would also delete PersistentVolumeClaims, and so their data."""
    policies = jobset["spec"].get("volumeClaimPolicies", ())
    return any(policy.get("retentionPolicy", {}).get("whenDeleted") != "Retain" for policy in policies)


def unfenced_storage(jobset: Object) -> str | None:
    """Return words for storage that two attempts must not write to at once, or None if the job has none."""
    if jobset["metadata"].get("annotations", {}).get(WAIT_FOR_LOST_ANNOTATION) == "false":
        return None
    variables = dict(conventions.variables(jobset))
    if "_KONDUKTOR_CHECKPOINTS" in variables and conventions.FIRST_ATTEMPT not in variables:
        return "its checkpoints, which the version that launched it cannot fence"
    for pod in conventions.pod_specs(jobset):
        volumes = {volume["name"]: volume for volume in pod.get("volumes", ())}
        for container in conventions.containers(pod):
            if container["name"] == MOUNTS:
                return "a mounted bucket"
            for mount in container.get("volumeMounts", ()):
                # A volume that the pod does not list is a claim that the JobSet creates.
                if not mount.get("readOnly") and _is_shared_and_writable(volumes.get(mount["name"], {})):
                    return f"the volume at {mount['mountPath']}"
    return None


def describe_wait_for_lost(jobset: Object, pod: Object) -> str:
    """Return why the job waits for a pod on a lost node, and what ends the wait."""
    name, node = pod["metadata"]["name"], pod["spec"]["nodeName"]
    if claims_deleted_with(jobset):
        cause, setting = "a new JobSet would lose the job's volume", ""
    else:
        cause = f"it may still be writing to {unfenced_storage(jobset)}"
        key = "job_config.wait_for_lost_pods: false"
        if not conventions.uses_entrypoint(jobset):
            key = f'the annotation {WAIT_FOR_LOST_ANNOTATION}: "false"'
        setting = f" For later jobs not to wait, mount the volume read-only, or set {key}."
    return (
        f"The job waits until the pod {name} is known to have ended, since {cause}. "
        f"That happens when {node} comes back or is removed from the cluster. "
        f"If it is switched off, run `kubectl delete node {node}`.{setting}"
    )


def _is_shared_and_writable(volume: Object) -> bool:
    if volume.keys() == {"name"} or not PRIVATE_KINDS.isdisjoint(volume):  # With no kind, it is an emptyDir.
        return False
    if "hostPath" in volume:
        return not f"{volume['hostPath']['path']}/".startswith(NODE_FOLDERS)
    return not any(isinstance(source, dict) and source.get("readOnly") for source in volume.values())
