"""The JobSet: its labels, its one replicated job, and what restarts it."""

from airflow_provider_konduktor.manifests import conventions
from airflow_provider_konduktor.manifests.conventions import GIVE_UP_CODE, QUEUE_LABEL, RESTART_CODE, Object
from airflow_provider_konduktor.manifests.identity import STALL_ANNOTATION, Identity
from airflow_provider_konduktor.manifests.pod import DO_NOT_EVICT
from airflow_provider_konduktor.manifests.variables import USER
from airflow_provider_konduktor.spec.task import Task

TTL_SECONDS = 7 * 24 * 3600
KUEUE_LIMIT_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"


def jobset(task: Task, identity: Identity, pod: Object, queue: str | None) -> Object:
    ours = _konduktor_labels(task, identity.name) | identity.labels
    chosen = ({QUEUE_LABEL: queue} if queue else {}) | task.resources.labels
    # Kueue would take a pod with its labels for a workload of its own.
    for_pods = {key: value for key, value in chosen.items() if not key.startswith("kueue.x-k8s.io/")}
    job = {
        "completionMode": "Indexed",
        "parallelism": task.num_nodes,
        "completions": task.completions,
        "backoffLimit": 0,
        "podFailurePolicy": _pod_failure_policy(),
        "template": {"metadata": {"labels": for_pods | ours, "annotations": dict(DO_NOT_EVICT)}, "spec": pod},
    }
    if limit := task.resources.time_limit:
        job["activeDeadlineSeconds"] = limit
        # Even with no queue named: Kueue may give the job a default one.
        chosen.setdefault(KUEUE_LIMIT_LABEL, str(limit))
    annotations = identity.annotations
    if stall := task.resources.job_config.stall_seconds:
        annotations[STALL_ANNOTATION] = str(stall)
    metadata = {"labels": chosen | ours, "annotations": annotations}
    return {
        "apiVersion": conventions.JOBSET_API,
        "kind": "JobSet",
        "metadata": identity.metadata(identity.name) | metadata,
        "spec": {
            "ttlSecondsAfterFinished": TTL_SECONDS,
            "failurePolicy": _failure_policy(task),
            "replicatedJobs": [
                {"name": conventions.REPLICATED_JOB, "replicas": 1, "template": {"spec": job}}
            ],
        },
    }


def _konduktor_labels(task: Task, name: str) -> dict[str, str]:
    """Konduktor's command line needs these on every JobSet in its namespace."""
    gpus = task.resources.accelerators
    return {
        "parent": "trainy",
        "trainy.ai/job-name": name,
        "trainy.ai/user-id": USER,
        "trainy.ai/username": USER,
        "trainy.ai/konduktor-managed": "true",
        "trainy.ai/accelerator": gpus.name if gpus else "None",
        "trainy.ai/num-accelerators": str(gpus.count if gpus else 0),
    } | ({"trainy.ai/accelerator-profile": gpus.profile} if gpus else {})


def _pod_failure_policy() -> Object:
    """Each rule puts its cause in the Job's failure message, which is all that a JobSet rule can match."""
    codes = {"containerName": conventions.CONTAINER, "operator": "In", "values": [RESTART_CODE, GIVE_UP_CODE]}
    return {
        "rules": [
            {"action": "FailJob", "onExitCodes": codes},
            {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        ]
    }


def _failure_policy(task: Task) -> Object:
    def on_pod_failure(name: str, action: str, *messages: str) -> Object:
        return {
            "name": name,
            "action": action,
            "onJobFailureReasons": ["PodFailurePolicy"],
            "onJobFailureMessagePatterns": list(messages),
        }

    disruptions = (f"exit code {RESTART_CODE} ", "has condition DisruptionTarget")
    return {
        "maxRestarts": task.resources.job_config.max_restarts,
        # Two attempts never overlap.
        "restartStrategy": "BlockingRecreate",
        "rules": [
            on_pod_failure("tooManyRestarts", "FailJobSet", f"exit code {GIVE_UP_CODE} "),
            on_pod_failure("disruption", "RestartJobSetAndIgnoreMaxRestarts", *disruptions),
            {"name": "timeLimit", "action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]},
        ],
    }
