"""All the objects of one job."""

import base64
import json
from dataclasses import dataclass, field
from importlib.resources import files

from airflow_provider_konduktor.manifests import conventions, metadata
from airflow_provider_konduktor.manifests.conventions import QUEUE_LABEL, Object
from airflow_provider_konduktor.manifests.fabric import fabric_warnings
from airflow_provider_konduktor.manifests.identity import Identity
from airflow_provider_konduktor.manifests.jobset import jobset
from airflow_provider_konduktor.manifests.own_jobset import own_jobset
from airflow_provider_konduktor.manifests.placement.choice import place
from airflow_provider_konduktor.manifests.placement.inventory import Inventory
from airflow_provider_konduktor.manifests.pod import Site, pod_spec
from airflow_provider_konduktor.spec.load import Loaded, LoadedManifest, LoadedTask
from airflow_provider_konduktor.spec.tree import dig

SCRIPTS = ("entrypoint.sh", "processes.sh", "report.sh", "barrier.sh")
# A Secret holds 1 MiB, and our own scripts take their share.
MAX_SCRIPT_BYTES = 1_000_000
# Past 1.5 MiB the API server answers 500, which would be tried again for minutes.
MAX_JOBSET_BYTES = 1 << 20


@dataclass
class Draft:
    """The objects in the order of their creation, so the JobSet is last, and what the log says of them."""

    objects: list[Object]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def manifest_draft(loaded: LoadedManifest, identity: Identity) -> Draft:
    item = _checked(loaded, own_jobset(loaded, identity))
    return Draft([item], warnings=fabric_warnings(item))


def task_draft(
    loaded: LoadedTask, identity: Identity, site: Site, workdir: bytes | None, inventory: Inventory
) -> Draft:
    task, placement = loaded.task, None
    draft = Draft(_dependents(loaded, identity, workdir))
    if gpus := task.resources.accelerators:
        labels = metadata.for_jobset(loaded.layers, {"labels": task.resources.labels})["labels"]
        placement = place(gpus, inventory, loaded.layers, queued=QUEUE_LABEL in labels)
        draft.notes += placement.notes
        draft.warnings += placement.warnings
    pod, notes = pod_spec(loaded, identity.name, site, placement)
    draft.notes += notes
    draft.objects.append(_checked(loaded, jobset(loaded, identity, pod)))
    if task.gang_size > 1:
        draft.warnings += fabric_warnings(draft.objects[-1])
    return draft


def _checked(loaded: Loaded, item: Object) -> Object:
    """For what shows only once every layer is merged."""
    if (size := len(json.dumps(item, ensure_ascii=False).encode())) > MAX_JOBSET_BYTES:
        raise loaded.error(
            "", f"makes a JobSet of {size:,} bytes, and the limit is 1 MiB. Put long text in a file."
        )
    claims = (
        each for policy in item["spec"].get("volumeClaimPolicies", ()) for each in policy.get("templates", ())
    )
    claimed = {dig(each, "metadata", "name") for each in claims}
    for pod in conventions.pod_specs(item):
        volumes = claimed | {each["name"] for each in pod.get("volumes", ())}
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            for mount in container.get("volumeMounts", ()):
                if (name := mount.get("name", "with no name")) not in volumes:
                    where = f"{mount['mountPath']} in {container['name']}"
                    raise loaded.error(
                        "", f"mounts the volume {name} at {where}. Add it to the pod's volumes."
                    )
    return item


def _dependents(loaded: LoadedTask, identity: Identity, workdir: bytes | None) -> list[Object]:
    def item(kind: str, name: str, **content: object) -> Object:
        about = metadata.signed(metadata.for_dependents(loaded.layers), identity, name)
        return {"apiVersion": "v1", "kind": kind, "metadata": about, **content}

    task, job = loaded.task, identity.name
    if (size := len((task.setup + task.run).encode())) > MAX_SCRIPT_BYTES:
        raise loaded.error("run", f"and setup hold {size:,} bytes, and the limit is {MAX_SCRIPT_BYTES:,}.")
    scripts = {name: (files(__package__) / "scripts" / name).read_text() for name in SCRIPTS}
    scripts |= {"setup.sh": task.setup, "run.sh": task.run, "token": identity.barrier_token}
    objects = [item("Secret", conventions.scripts_secret(job), stringData=scripts)]
    if workdir is not None:
        packed = {"workdir.tar.gz": base64.b64encode(workdir).decode()}
        objects.append(item("Secret", conventions.workdir_secret(job), data=packed))
    if task.gang_size > 1:
        # Its name resolves before any pod starts. A pod's own name would not, and DNS remembers a miss.
        barrier = {
            "selector": {conventions.JOBSET_NAME_LABEL: job, conventions.POD_INDEX: "0"},
            "ports": [{"name": "tcp-barrier", "port": conventions.BARRIER_PORT}],
            "publishNotReadyAddresses": True,
        }
        objects.append(item("Service", conventions.barrier_service(job), spec=barrier))
    return objects
