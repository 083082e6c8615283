"""The labels and annotations of a job's objects, from every layer of its configuration."""

from collections.abc import Mapping

from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object
from airflow_provider_konduktor._core.manifests.identity import PREFIX, Identity
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.spec.accelerators import Accelerators
from airflow_provider_konduktor._core.spec.fields import TIME_LIMIT_KEYS, TIME_LIMIT_LABEL, time_limit
from airflow_provider_konduktor._core.spec.layers import Layers

USER = "airflow"
KUEUE = "kueue.x-k8s.io/"
KUEUE_LIMIT_LABEL = KUEUE + "max-exec-time-seconds"
# What `kubectl get` prints has this, with the manifest as it once was.
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
EMPTY: Object = {"labels": {}, "annotations": {}}


def for_jobset(layers: Layers, own: Object) -> Object:
    patches: list[Object] = []
    for layer in layers.each:
        # SkyPilot, which has only pods, names the queue on those.
        on_pods = layer.pod_config.get("metadata", {})
        lifted = {
            kind: {
                key: value
                for key, value in entries.items()
                if key in TIME_LIMIT_KEYS or (kind == "labels" and key.startswith(KUEUE))
            }
            for kind, entries in on_pods.items()
        }
        queue = {QUEUE_LABEL: name} if (name := layer.kueue.local_queue_name) else {}
        patches += [layer.custom_metadata, lifted, layer.jobset_config.get("metadata", {}), {"labels": queue}]
    return merged(EMPTY, *(each for patch in (*patches, own) for each in _with_time_limit(patch)))


def _with_time_limit(patch: Object) -> list[Object]:
    """A limit in any spelling replaces the earlier layers' in all."""
    given = patch.get("annotations", {}) | patch.get("labels", {})
    if given.keys().isdisjoint(TIME_LIMIT_KEYS):
        return [patch]
    limit, cleared = time_limit(given), dict.fromkeys(TIME_LIMIT_KEYS)
    # Kueue's even with no queue named, since it may give the job a default one.
    first = {"labels": cleared | {KUEUE_LIMIT_LABEL: limit}, "annotations": cleared}
    return [first, patch, {"labels": {TIME_LIMIT_LABEL: limit}}]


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
