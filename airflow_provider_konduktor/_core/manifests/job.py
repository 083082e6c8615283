"""All the objects of one job."""

from airflow_provider_konduktor._core.manifests import conventions, metadata
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object
from airflow_provider_konduktor._core.manifests.fabric import fabric_warnings
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings, ResolvedInputs
from airflow_provider_konduktor._core.manifests.jobset import jobset
from airflow_provider_konduktor._core.manifests.objects import (
    RenderedObjects,
    checked,
    dependent,
    file_secrets,
    task_parts,
    value_secrets,
)
from airflow_provider_konduktor._core.manifests.own_jobset import own_jobset
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory
from airflow_provider_konduktor._core.manifests.pod import pod_spec
from airflow_provider_konduktor._core.manifests.remote_access import ssh_part, tailscale_part
from airflow_provider_konduktor._core.manifests.secrets import marked_part
from airflow_provider_konduktor._core.spec.load import LoadedManifest, LoadedTask


def manifest_objects(loaded: LoadedManifest, identity: Identity, inputs: ResolvedInputs) -> RenderedObjects:
    marked = marked_part(loaded, identity.name, inputs)
    item = own_jobset(loaded, identity, marked.variables)
    secrets = value_secrets(loaded, identity, item, marked, inputs)
    return RenderedObjects([*secrets, checked(loaded, item)], warnings=fabric_warnings(item))


def task_objects(
    loaded: LoadedTask,
    identity: Identity,
    installation: InstallationSettings,
    inputs: ResolvedInputs,
    inventory: Inventory,
) -> RenderedObjects:
    task, job, draft = loaded.task, identity.name, RenderedObjects([])
    labels = metadata.for_jobset(loaded.layers, {"labels": task.resources.labels})["labels"]
    placement = draft.place(loaded, inventory, queued=QUEUE_LABEL in labels)
    access = (ssh_part(loaded, job), tailscale_part(loaded, job, installation))
    whole, asked = task_parts(loaded, identity, installation, inputs, access)
    whole.texts["token"] = identity.barrier_token
    pod, notes = pod_spec(loaded, identity, installation, placement, whole, asked)
    draft.notes += notes + whole.notes
    item = jobset(loaded, identity, pod, whole.annotations)
    secrets = value_secrets(loaded, identity, item, whole, inputs)
    barrier = [_barrier(loaded, identity)] if task.gang_size > 1 else []
    files = file_secrets(loaded, identity, whole, inputs, draft)
    draft.objects = [*files, *barrier, *secrets, checked(loaded, item)]
    if barrier:
        draft.warnings += fabric_warnings(item)
    return draft


def _barrier(loaded: LoadedTask, identity: Identity) -> Object:
    """Its name resolves before any pod starts. A pod's own name would not, and DNS remembers a miss."""
    spec = {
        "selector": {conventions.JOBSET_NAME_LABEL: identity.name, conventions.POD_INDEX: "0"},
        "ports": [{"name": "tcp-barrier", "port": conventions.BARRIER_PORT}],
        "publishNotReadyAddresses": True,
    }
    return dependent(loaded, identity, "Service", conventions.barrier_service(identity.name), spec=spec)
