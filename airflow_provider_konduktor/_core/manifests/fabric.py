"""Notice a job whose GPUs on several nodes would talk over the pods' ordinary network."""

import re

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.accelerators import AMD, NVIDIA
from airflow_provider_konduktor._core.spec.tree import dig

DEVICE = re.compile(
    r"rdma|infiniband|roce|mlnx|mellanox|sriov|hostdev|networking\.gke|[/_.-](efa|ib|hca)(?![a-z])", re.I
)
ATTACHMENTS = ("k8s.v1.cni.cncf.io/networks", "networking.gke.io/interfaces")
RECIPES = "docs/accelerators.md has recipes."


def fabric_warnings(jobset: Object) -> list[str]:
    sizes, at_first, templates = [0], 0, []
    for entry in jobset["spec"]["replicatedJobs"]:
        job = entry["template"]["spec"]
        if {NVIDIA, AMD} & _resources(job["template"]):
            templates.append(job["template"])
            sizes.append(entry.get("replicas", 1) * job.get("parallelism", 1))
            is_later = any(each["status"] == "Complete" for each in entry.get("dependsOn", ()))
            at_first += 0 if is_later else sizes[-1]
    if (pods := max(at_first, *sizes)) < 2:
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
    given = (
        dig(each, "resources", bound) or {}
        for each in template["spec"]["containers"]
        for bound in ("limits", "requests")
    )
    return {name for amounts in given for name, amount in amounts.items() if amount != "0"}


def _has_fabric(template: Object) -> bool:
    pod, annotations = template["spec"], dig(template, "metadata", "annotations") or {}
    paths = (dig(volume, "hostPath", "path") or "" for volume in pod.get("volumes", ()))
    return bool(
        any(map(DEVICE.search, (*_resources(template), *paths)))
        or any(key in annotations for key in ATTACHMENTS)
        or pod.get("resourceClaims")
        or any(dig(each, "securityContext", "privileged") for each in pod["containers"])
    )


def _may_pin_memory(template: Object) -> bool:
    return any(
        dig(each, "securityContext", "privileged")
        or {"IPC_LOCK", "CAP_IPC_LOCK", "ALL"}
        & set(dig(each, "securityContext", "capabilities", "add") or ())
        for each in template["spec"]["containers"]
    )
