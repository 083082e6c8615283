"""This module warns about a job whose GPUs on several nodes would use the ordinary pod network."""

import re

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.accelerators import AMD, NVIDIA
from airflow_provider_konduktor._core.spec.tree import dig

DEVICE = re.compile(
    r"rdma|infiniband|roce|mlnx|mellanox|sriov|hostdev|networking\.gke|[/_.-](efa|ib|hca)(?![a-z])", re.I
)
ATTACHMENTS = ("k8s.v1.cni.cncf.io/networks", "networking.gke.io/interfaces")
RECIPES = "docs/guides/scheduling.md has recipes."


def fabric_warnings(jobset: Object) -> list[str]:
    templates = []
    largest = concurrent = 0
    for entry in jobset["spec"]["replicatedJobs"]:
        job = entry["template"]["spec"]
        if {NVIDIA, AMD} & _resources(job["template"]):
            templates.append(job["template"])
            count = entry.get("replicas", 1) * job.get("parallelism", 1)
            largest = max(largest, count)
            if not any(each["status"] == "Complete" for each in entry.get("dependsOn", ())):
                concurrent += count
    if (pods := max(concurrent, largest)) < 2:
        return []
    if not any(map(_has_fabric, templates)):
        return [
            f"The job has GPUs in {pods} pods and asks for no InfiniBand or EFA device, so between nodes it "
            f"uses the pods' ordinary network, which can be many times slower. {RECIPES}"
        ]
    if not any(map(_may_pin_memory, templates)):
        return [
            f"The job asks for a fast network but not for IPC_LOCK, which RDMA needs to pin memory. {RECIPES}"
        ]
    return []


def _resources(template: Object) -> set[str]:
    containers = template["spec"]["containers"]
    given = (dig(each, "resources", bound) or {} for each in containers for bound in ("limits", "requests"))
    return {name for amounts in given for name, amount in amounts.items() if amount != "0"}


def _has_fabric(template: Object) -> bool:
    pod = template["spec"]
    annotations = dig(template, "metadata", "annotations") or {}
    paths = (dig(volume, "hostPath", "path") or "" for volume in pod.get("volumes", ()))
    return bool(
        any(map(DEVICE.search, (*_resources(template), *paths)))
        or any(key in annotations for key in ATTACHMENTS)
        or pod.get("resourceClaims")
        or any(dig(each, "securityContext", "privileged") for each in pod["containers"])
    )


def _may_pin_memory(template: Object) -> bool:
    for container in template["spec"]["containers"]:
        added = set(dig(container, "securityContext", "capabilities", "add") or ())
        if dig(container, "securityContext", "privileged") or added & {"IPC_LOCK", "CAP_IPC_LOCK", "ALL"}:
            return True
    return False
