"""What a rank asks of its node."""

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.quantities import GIB, Cpus, Memory
from airflow_provider_konduktor._core.spec.resources import Resources

CPUS_PER_GPU = 4
GIB_PER_GPU = 16


def asked_resources(resources: Resources, device: str | None) -> Object:
    """What the task's own keys set. `device` is the resource that its accelerators are."""
    cpus, memory, gpus = resources.cpus, resources.memory, resources.accelerators
    if memory and (basis := cpus or (gpus and Cpus(CPUS_PER_GPU * gpus.count * 1000))):
        memory = memory.for_cpus(basis)
    amounts = {"cpu": cpus, "memory": memory, "ephemeral-storage": resources.ephemeral_storage}
    devices = {device: str(gpus.count)} if gpus else {}
    return {
        "requests": {key: str(amount) for key, amount in amounts.items() if amount} | devices,
        "limits": {key: str(amount) for key, amount in amounts.items() if amount and amount.limited}
        | devices,
    }


def drop_lower_limits(amounts: Object, resources: Resources) -> None:
    """A pod_config's limit gives way to a request of the task's, such as 32+, that is above it."""
    asked = asked_resources(resources, None)
    for kind in (asked["requests"].keys() - asked["limits"].keys()) & amounts["limits"].keys():
        from kubernetes.utils import parse_quantity

        if parse_quantity(amounts["limits"][kind]) < parse_quantity(amounts["requests"][kind]):
            del amounts["limits"][kind]


def add_gpu_defaults(amounts: Object, gpus: int) -> list[str]:
    """For what neither the task nor a pod_config sets. Returns what the task log should say of it."""
    notes = []
    for key, kind, amount in (
        ("cpus", "cpu", Cpus(CPUS_PER_GPU * gpus * 1000)),
        ("memory", "memory", Memory(GIB_PER_GPU * gpus * GIB)),
    ):
        if kind not in amounts["requests"] | amounts["limits"]:
            amounts["requests"][kind] = str(amount)
            notes.append(f"resources.{key} is not set, so each rank requests {amount}, with no limit.")
    return notes
