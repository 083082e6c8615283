"""The labels and annotations of a job's objects, from every layer of its configuration."""

from collections.abc import Mapping

from airflow_provider_konduktor.manifests.conventions import QUEUE_LABEL, Object
from airflow_provider_konduktor.manifests.identity import PREFIX, Identity
from airflow_provider_konduktor.manifests.merge import merged
from airflow_provider_konduktor.spec.accelerators import Accelerators
from airflow_provider_konduktor.spec.fields import TIME_LIMIT_LABEL
from airflow_provider_konduktor.spec.layers import Layers

USER = "airflow"
KUEUE = "kueue.x-k8s.io/"
KUEUE_LIMIT_LABEL = KUEUE + "max-exec-time-seconds"
EMPTY: Object = {"labels": {}, "annotations": {}}


def for_jobset(layers: Layers, own: Object) -> Object:
    metadata = EMPTY
    for layer in layers.each:
        # SkyPilot, which has only pods, names the queue on those.
        on_pods = layer.pod_config.get("metadata", {}).get("labels", {})
        of_kueue = {key: value for key, value in on_pods.items() if key.startswith(KUEUE)}
        queue = {QUEUE_LABEL: name} if (name := layer.kueue.local_queue_name) else {}
        patches = (layer.custom_metadata, {"labels": of_kueue}, layer.jobset_config.get("metadata", {}))
        metadata = merged(metadata, *patches, {"labels": queue})
    metadata = merged(metadata, own)
    if limit := metadata["labels"].get(TIME_LIMIT_LABEL):
        # Even with no queue named: Kueue may give the job a default one.
        metadata["labels"].setdefault(KUEUE_LIMIT_LABEL, limit)
    return metadata


def for_pods(layers: Layers, defaults: Object, own: Object) -> Object:
    patches = (
        patch for each in layers.each for patch in (each.custom_metadata, each.pod_config.get("metadata", {}))
    )
    metadata = merged(EMPTY, defaults, *patches, own)
    # Kueue would take a pod with its labels for a workload of its own.
    labels = {key: value for key, value in metadata["labels"].items() if not key.startswith(KUEUE)}
    return metadata | {"labels": labels}


def for_dependents(layers: Layers) -> Object:
    return merged(EMPTY, *layers.all("custom_metadata"))


def signed(metadata: Object, identity: Identity, name: str) -> Object:
    """With our own labels and annotations, which nothing else may set."""
    own = identity.metadata(name)
    return own | {key: without_ours(metadata.get(key, {})) | own[key] for key in EMPTY}


def without_ours(entries: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in entries.items() if not key.startswith(PREFIX)}


def konduktor_labels(name: str, gpus: Accelerators | None) -> dict[str, str]:
    """Konduktor's command line needs these on every JobSet in its namespace."""
    return {
        "parent": "trainy",
        "trainy.ai/job-name": name,
        "trainy.ai/user-id": USER,
        "trainy.ai/username": USER,
        "trainy.ai/konduktor-managed": "true",
        "trainy.ai/accelerator": gpus.names[0] if gpus else "None",
        "trainy.ai/num-accelerators": str(gpus.count if gpus else 0),
    } | ({"trainy.ai/accelerator-profile": gpus.profiles[0]} if gpus else {})
