"""Run a small job of two ranks, and report what only a pod can find out."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from airflow_provider_konduktor._core.checks.check import FAILED, OFF, OK, WARNING, Check
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts
from airflow_provider_konduktor._core.jobs.status.outcome import Failure
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.kube.platform import read_platform
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.conventions import BARRIER_PORT
from airflow_provider_konduktor._core.manifests.parts import UNPRIVILEGED
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import ANY_NODE
from airflow_provider_konduktor._core.monitor.events import Event, Note, Output
from airflow_provider_konduktor._core.nodes.gpu_capacity import UNLABELLED, count_gpus
from airflow_provider_konduktor._core.pods.failure import STEPS
from airflow_provider_konduktor._core.spec.accelerators import AMD, NVIDIA
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor._runtime.launch.direct import DirectLauncher
from airflow_provider_konduktor._runtime.prepare.render import plan_of
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError

RANKS = (0, 1)
NO_GPUS = "none"
# The checks are in the order in which a pod passes them.
STAGES = ("pod-start", "pod-image", "pod-gpu", "pod-bucket-write", "pod-barrier", "pod-bucket-read")
START, IMAGE, GPU, BUCKET_WRITE, BARRIER, BUCKET_READ = STAGES
SCRIPT = """
echo "node $KONDUKTOR_NODENAME"
[ "$NUM_GPUS_PER_NODE" = 0 ] || nvidia-smi -L 2>/dev/null || true
[ -n "$KONDUKTOR_OUTPUT_URI" ] || exit 0
file=$KONDUKTOR_OUTPUT_URI/check-$RANK
echo written | rclone --quiet rcat "$file" && text=$(rclone --quiet cat "$file") || true
rclone --quiet deletefile "$file" || true
[ "$text" = written ]
"""
REMEDIES = {
    BARRIER: f"Allow TCP port {BARRIER_PORT} between a job's pods, and their DNS lookups.",
    BUCKET_READ: "Let the pods' identity read the bucket.",
}


@dataclass(frozen=True)
class TrialOptions:
    """The flags of `check --run`.

    Attributes:
        image: The image, or None for the connection's or else the helper image.
        gpus: The accelerators of each rank, NO_GPUS, or None for one GPU of any type that has two free.
        seconds: How long the job may wait for nodes, and then for each later step.
    """

    namespace: str | None
    image: str | None
    gpus: str | None
    seconds: int


def run_trial_job(clusters: Clusters, options: TrialOptions, log: Logger) -> list[Check]:
    """Run the job, delete it, and return a check for each stage."""
    session = clusters.session(None)
    settings, task = session.settings, _task(session, options)
    plan = plan_of(task, None, None, None, settings.installation(), settings.defaults)
    launcher = DirectLauncher(clusters, plan, options.namespace, None, log)
    lines: list[str] = []

    def on_event(event: Event) -> None:
        if isinstance(event, Output):
            lines.extend(event.lines)
        elif isinstance(event, Note):
            log.info("%s", event.text)

    try:
        launcher.create()
    except KonduktorError as error:
        return [Check(START, FAILED, str(error))]
    try:
        outcome = launcher.follow(
            JobMonitorOptions(RANKS, Timeouts(options.seconds, options.seconds)), on_event
        )
    finally:
        launcher.stop()
    assert outcome is not None
    passed = _passed(task["resources"], plan.layers.bucket, lines)
    return list(_until_failure(passed, outcome.failure))


def _task(session: Session, options: TrialOptions) -> dict[str, Any]:
    settings = session.settings
    own_image = options.image or settings.defaults.image
    gpus = options.gpus or _free_gpus(session)
    apart = {
        "labelSelector": {"matchLabels": {"konduktor-check": "true"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]
    }
    pod: dict[str, Any] = {"affinity": {"podAntiAffinity": preferred}}
    platform = session.call(read_platform, session.namespace(options.namespace), False)
    if platform.is_restricted and not (own_image or platform.assigns_users):
        pod["securityContext"] = {"runAsUser": UNPRIVILEGED["runAsUser"]}
    label = {"accelerator_label": ANY_NODE} if gpus.startswith(UNLABELLED) else {}
    resources = {
        "image_id": own_image or settings.installation().helper_image,
        "accelerators": None if gpus == NO_GPUS else gpus,
        "cpus": 0.25,
        "memory": "512Mi",
        "labels": {"konduktor-check": "true"},
        # A rank that has no node must be reported as that, and not as missing from the barrier.
        "job_config": {"setup_seconds": options.seconds + 10, "grace_seconds": 5, "discard_outputs": True},
    }
    config = {"kubernetes": {"pod_config": {"spec": pod}} | label}
    return {"name": "check", "num_nodes": len(RANKS), "run": SCRIPT, "resources": resources, "config": config}


def _free_gpus(session: Session) -> str:
    with suppress(ClusterError):  # Airflow may not list the nodes.
        for count in session.call(count_gpus, session.settings.gpu_formats()):
            free = count.total - count.unavailable if count.free is None else count.free
            vendors = (NVIDIA,) if count.type == UNLABELLED else (NVIDIA, AMD)
            if count.resource in vendors and free >= len(RANKS):
                return f"{count.type}:1"
    return NO_GPUS


def _passed(resources: dict[str, Any], bucket: object, lines: list[str]) -> list[Check]:
    """Return the checks as they are if the job succeeds."""
    nodes = sorted({line.removeprefix("node ") for line in lines if line.startswith("node ")})
    models = sorted(
        {line.partition(": ")[2].partition(" (UUID")[0] for line in lines if line.startswith("GPU ")}
    )
    gpu = Check(GPU, OK, f"Each rank sees its GPU: {', '.join(models) or resources['accelerators']}.")
    if not resources["accelerators"]:
        gpu = Check(GPU, OFF, "The job asked for no GPU.", "To wait for some, give --gpus, such as H100:1.")
    barrier = Check(BARRIER, OK, f"The ranks reached each other, on {' and '.join(nodes) or 'their nodes'}.")
    if len(nodes) == 1:
        barrier = Check(
            BARRIER, WARNING, f"The ranks reached each other, but both were on the node {nodes[0]}."
        )
    write, read = (
        Check(name, OK, f"The pods can {verb} {bucket}.")
        if bucket
        else Check(name, OFF, "There is no bucket.")
        for name, verb in ((BUCKET_WRITE, "write to"), (BUCKET_READ, "read"))
    )
    start = Check(START, OK, "The pods were created, and got nodes.")
    return [start, Check(IMAGE, OK, f"The nodes have {resources['image_id']}."), gpu, write, barrier, read]


def _until_failure(passed: list[Check], failure: Failure | None) -> Iterator[Check]:
    failed_at = STAGES.index(_stage_of(failure)) if failure else len(STAGES)
    for index, check in enumerate(passed):
        if index < failed_at:
            yield check
        elif index == failed_at and failure:
            detail = " ".join([failure.summary, *failure.last_lines[-2:]])
            yield Check(check.name, FAILED, detail, REMEDIES.get(check.name, ""))
        else:
            yield Check(check.name, OFF, "The job did not get this far.")


def _stage_of(failure: Failure) -> str:
    for step, stage in (("gpu", GPU), ("bucket", BUCKET_WRITE), ("barrier", BARRIER)):
        if STEPS[step] in failure.summary:
            return stage
    if any(word in failure.summary for word in ("ErrImage", "InvalidImageName", "runAsNonRoot and image")):
        return IMAGE
    # The pods have nodes, and the kubelet has reported no error yet, as during a slow pull.
    if "startup_timeout" in failure.summary and not re.search(
        "has no node|cannot be created", failure.summary
    ):
        return IMAGE
    has_run = failure.kind == "JobFailed" and any(line.startswith("node ") for line in failure.last_lines)
    return BUCKET_READ if has_run else START
