"""This module computes the resource requests and limits of a rank's container."""

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.quantities import GIB, Cpus, Memory
from airflow_provider_konduktor._core.spec.resources import Resources

CPUS_PER_GPU = 4
GIB_PER_GPU = 16


def requested_resources(resources: Resources, device: str | None) -> Object:
    """Return the requests and limits that the task's keys set. `device` is its accelerators' resource."""
    cpus, memory, gpus = resources.cpus, resources.memory, resources.accelerators
    # Memory may be given as a multiple of the CPUs.
    basis = cpus or (gpus and Cpus(CPUS_PER_GPU * gpus.count * 1000))
    if memory and basis:
        memory = memory.for_cpus(basis)
    amounts = {"cpu": cpus, "memory": memory, "ephemeral-storage": resources.ephemeral_storage}
    devices = {device: str(gpus.count)} if gpus else {}
    requests = {key: str(amount) for key, amount in amounts.items() if amount}
    limits = {key: str(amount) for key, amount in amounts.items() if amount and amount.limited}
    return {"requests": requests | devices, "limits": limits | devices}


def drop_lower_limits(amounts: Object, resources: Resources) -> None:
    """Remove a pod_config's limit if the task requests more with no limit, as with `cpus: 32+`."""
    requested = requested_resources(resources, None)
    for kind in (requested["requests"].keys() - requested["limits"].keys()) & amounts["limits"].keys():
        from kubernetes.utils import parse_quantity

        if parse_quantity(amounts["limits"][kind]) < parse_quantity(amounts["requests"][kind]):
            del amounts["limits"][kind]


def add_gpu_defaults(amounts: Object, gpus: int) -> list[str]:
    """Request CPU and memory for each GPU unless they are set, and return notes for the task log."""
    notes = []
    for key, kind, amount in (
        ("cpus", "cpu", Cpus(CPUS_PER_GPU * gpus * 1000)),
        ("memory", "memory", Memory(GIB_PER_GPU * gpus * GIB)),
    ):
        if kind not in amounts["requests"] | amounts["limits"]:
            amounts["requests"][kind] = str(amount)
            notes.append(f"resources.{key} is not set, so each rank requests {amount}, with no limit.")
    return notes
