"""The manifests, the pod's scripts and the engine share these names, numbers and accessors."""

from typing import Any

from airflow_provider_konduktor._core.manifests.identity import ENTRIES_ANNOTATION
from airflow_provider_konduktor._core.spec import manifest, patches, resources, volumes
from airflow_provider_konduktor._core.spec.accelerators import AMD, NVIDIA

Object = dict[str, Any]

# These are defined in the spec package, which validates task files against them.
CONTAINER, REPLICATED_JOB = patches.CONTAINER, patches.REPLICATED_JOB
RESTART_CODE, GIVE_UP_CODE = resources.RESTART_CODE, resources.GIVE_UP_CODE
# containerd reports this exit code for a container that was running when its node went down.
REBOOT_CODE = 255
JOBSET_API = manifest.JOBSET_API
KEDA_API = "keda.sh/v1alpha1"
AIBRIX_API = "autoscaling.aibrix.ai/v1alpha1"

HOME = "/konduktor"
OUTPUT_DIR = f"{HOME}/output"
CHECKPOINT_DIR = volumes.CHECKPOINT_DIR
# This prefix marks each line of a result that is sent through the pod's log.
FRAME = "::konduktor-result::"
# This is a memory volume for secrets, at the path that Konduktor uses for them.
PRIVATE_DIR = "/run/konduktor"
BARRIER_PORT, SSH_PORT = 29490, 2222
# The musl build is statically linked, so it runs in any image. The plain tag needs its own C library.
HELPER_IMAGE = "busybox:1.37-musl"
RCLONE_IMAGE = "rclone/rclone:1.73.3"
TAILSCALE_IMAGE = "tailscale/tailscale:stable"

JOBSET_NAME_LABEL = "jobset.sigs.k8s.io/jobset-name"
ATTEMPT_LABEL = "jobset.sigs.k8s.io/restart-attempt"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
POD_INDEX = "batch.kubernetes.io/job-completion-index"
# In a work queue, these count the earlier pods of a pod's item: those that failed, and those that were
# disrupted.
ITEM_FAILURES = "batch.kubernetes.io/job-index-failure-count"
ITEM_DISRUPTIONS = "batch.kubernetes.io/job-index-ignored-failure-count"
FIRST_ATTEMPT = "_KONDUKTOR_FIRST_ATTEMPT"
LAST_ATTEMPT = "_KONDUKTOR_LAST_ATTEMPT"
HOLD_SECONDS = "_KONDUKTOR_HOLD_SECONDS"
# A rank has this file while another rank does not answer it, and its readiness probe then fails.
PEER_SILENT = f"{HOME}/state/peer_silent"


def barrier_service(job: str) -> str:
    return f"{job}-barrier"


def scripts_secret(job: str) -> str:
    return f"{job}-scripts"


def files_secret(job: str) -> str:
    return f"{job}-files"


def values_secret(job: str) -> str:
    return f"{job}-secrets"


def registry_secret(job: str) -> str:
    return f"{job}-registry"


def entries_secret(job: str) -> str:
    """Return the name of the Secret that holds a JobSet manifest for each entry in the job's cluster."""
    return f"{job}-entries"


def pending_service(job: str) -> str:
    """Return the name of the Service that exists while the job's Secrets have no owner.

    Cleanup finds such Secrets through this Service, so it does not have to list Secrets.
    """
    return f"{job}-pending"


def staging_secret(job: str) -> str:
    """Return the name of the Secret that holds the job's next JobSet while the last one is being deleted."""
    return f"{job}-replacement"


def dependents(job: str) -> list[tuple[str, str]]:
    """Return the kind and name of each object that a job may have besides its JobSet."""
    secrets = (scripts_secret, files_secret, values_secret, registry_secret, entries_secret)
    return [*(("Secret", name(job)) for name in secrets), ("Service", barrier_service(job))]


def pod_templates(item: Object) -> list[Object]:
    """Return the pod templates of a JobSet or a Deployment."""
    if "template" in item["spec"]:
        return [item["spec"]["template"]]
    return [job["template"]["spec"]["template"] for job in item["spec"].get("replicatedJobs", ())]


def pod_specs(item: Object) -> list[Object]:
    return [template.get("spec", {}) for template in pod_templates(item)]


def variables(jobset: Object) -> list[tuple[str, str]]:
    """Return the name and value of each environment variable that the JobSet sets to a literal."""
    return [(entry["name"], entry["value"]) for entry in env_entries(jobset) if "value" in entry]


def containers(pod: Object) -> list[Object]:
    return [*pod.get("initContainers", ()), *pod.get("containers", ())]


def gpus_of(pod: Object) -> int:
    """Return how many NVIDIA and AMD GPUs the pod's containers request."""
    limits = (each.get("resources", {}).get("limits", {}) for each in pod.get("containers", ()))
    amounts = (str(each.get(resource, 0)) for each in limits for resource in (NVIDIA, AMD))
    # A JobSet accepts any quantity, even a fraction, from which no pod can be created.
    return sum(int(each) for each in amounts if each.isdecimal())


def env_entries(jobset: Object) -> list[Object]:
    return [entry for pod in pod_specs(jobset) for each in containers(pod) for entry in each.get("env", ())]


def secret_keys(jobset: Object) -> set[tuple[str, str]]:
    """Return the Secret's name and the key of each secretKeyRef among the environment variables."""
    sources = (entry.get("valueFrom", {}).get("secretKeyRef") for entry in env_entries(jobset))
    return {(each.get("name"), each.get("key")) for each in sources if each}


def uses_entrypoint(jobset: Object) -> bool:
    """Return whether the pods run the provider's entrypoint, as those of a task file do."""
    return "_KONDUKTOR_JOB" in dict(variables(jobset))


def has_barrier(jobset: Object) -> bool:
    return dict(variables(jobset)).get("_KONDUKTOR_GANG_SIZE", "1") != "1"


def needed_dependents(jobset: Object) -> set[str]:
    """Return the names of the Secrets and the Service that the job cannot do without."""
    mounted = (volume for pod in pod_specs(jobset) for volume in pod.get("volumes", ()))
    names = {volume["secret"]["secretName"] for volume in mounted if "secret" in volume}
    names |= {name for name, _ in secret_keys(jobset)}
    names |= {each.get("name") for pod in pod_specs(jobset) for each in pod.get("imagePullSecrets", ())}
    if ENTRIES_ANNOTATION in jobset["metadata"].get("annotations", {}):
        names.add(entries_secret(jobset["metadata"]["name"]))
    if has_barrier(jobset):
        names.add(barrier_service(jobset["metadata"]["name"]))
    return names
