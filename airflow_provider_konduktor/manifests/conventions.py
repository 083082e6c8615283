"""Names and numbers that the manifests, the pod's scripts and the engine must agree on."""

from typing import Any

Object = dict[str, Any]

CONTAINER = "konduktor-container"
REPLICATED_JOB = "workers"
HOME = "/konduktor"
OUTPUT_DIR = f"{HOME}/output"
BARRIER_PORT = 29490
RESTART_CODE = 213
GIVE_UP_CODE = 214
# Static, so that it runs in any image. The plain busybox tag needs its own C library.
HELPER_IMAGE = "busybox:1.37-musl"

JOBSET_API = "jobset.x-k8s.io/v1alpha2"
JOBSET_NAME_LABEL = "jobset.sigs.k8s.io/jobset-name"
ATTEMPT_LABEL = "jobset.sigs.k8s.io/restart-attempt"
POD_INDEX = "batch.kubernetes.io/job-completion-index"


def barrier_service(job: str) -> str:
    return f"{job}-barrier"


def scripts_secret(job: str) -> str:
    return f"{job}-scripts"


def workdir_secret(job: str) -> str:
    return f"{job}-workdir"


def dependents(job: str) -> list[tuple[str, str]]:
    """The kind and name of each object that a job may have beside its JobSet."""
    return [
        ("Secret", scripts_secret(job)),
        ("Secret", workdir_secret(job)),
        ("Service", barrier_service(job)),
    ]
