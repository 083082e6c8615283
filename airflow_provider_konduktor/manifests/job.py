"""All the objects of one job."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files

from airflow_provider_konduktor.manifests import conventions
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.manifests.identity import Identity
from airflow_provider_konduktor.manifests.jobset import jobset
from airflow_provider_konduktor.manifests.pod import pod_spec
from airflow_provider_konduktor.spec.load import LoadedTask

SCRIPTS = ("entrypoint.sh", "processes.sh", "report.sh", "barrier.sh")
# A Secret holds 1 MiB, and our own scripts take their share.
MAX_SCRIPT_BYTES = 1_000_000


@dataclass(frozen=True)
class Site:
    """What the connection and Airflow add to a task."""

    queue: str | None = None
    pull_secrets: tuple[str, ...] = ()
    helper_image: str = conventions.HELPER_IMAGE
    variables: Mapping[str, str] = field(default_factory=dict)
    installation: str | None = None


def job_objects(loaded: LoadedTask, identity: Identity, site: Site, workdir: bytes | None) -> list[Object]:
    """The objects in the order of their creation, so the JobSet is last."""
    task = loaded.task
    if (size := len((task.setup + task.run).encode())) > MAX_SCRIPT_BYTES:
        raise loaded.error("run", f"and setup hold {size:,} bytes, and the limit is {MAX_SCRIPT_BYTES:,}.")
    scripts = {name: (files(__package__) / "scripts" / name).read_text() for name in SCRIPTS}
    scripts |= {"setup.sh": task.setup, "run.sh": task.run, "token": identity.barrier_token}
    objects = [_secret(identity, conventions.scripts_secret(identity.name)) | {"stringData": scripts}]
    if workdir is not None:
        packed = {"workdir.tar.gz": base64.b64encode(workdir).decode()}
        objects.append(_secret(identity, conventions.workdir_secret(identity.name)) | {"data": packed})
    if task.gang_size > 1:
        objects.append(_barrier_service(identity))
    pod = pod_spec(task, identity.name, site.helper_image, site.variables)
    if site.pull_secrets:
        pod["imagePullSecrets"] = [{"name": name} for name in site.pull_secrets]
    return [*objects, jobset(task, identity, pod, site.queue)]


def _secret(identity: Identity, name: str) -> Object:
    return {"apiVersion": "v1", "kind": "Secret", "metadata": identity.metadata(name)}


def _barrier_service(identity: Identity) -> Object:
    """Its name resolves before any pod starts. A pod's own name would not, and DNS remembers a miss."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": identity.metadata(conventions.barrier_service(identity.name)),
        "spec": {
            "selector": {conventions.JOBSET_NAME_LABEL: identity.name, conventions.POD_INDEX: "0"},
            "ports": [{"name": "tcp-barrier", "port": conventions.BARRIER_PORT}],
            "publishNotReadyAddresses": True,
        },
    }
