"""What a rank asks of its node."""

from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.spec.quantities import GIB, Cpus, Memory
from airflow_provider_konduktor.spec.task import Resources

CPUS_PER_GPU = 4
GIB_PER_GPU = 16


def container_resources(resources: Resources) -> Object:
    cpus, memory, gpus = resources.cpus, resources.memory, resources.accelerators
    if gpus:
        cpus = cpus or Cpus(CPUS_PER_GPU * gpus.count * 1000, limited=False)
        memory = memory or Memory(GIB_PER_GPU * gpus.count * GIB, limited=False)
    if memory and cpus:
        memory = memory.for_cpus(cpus)
    amounts: dict[str, Cpus | Memory | None] = {"cpu": cpus, "memory": memory}
    devices = {gpus.resource: str(gpus.count)} if gpus else {}
    return {
        "requests": {key: str(amount) for key, amount in amounts.items() if amount} | devices,
        "limits": {key: str(amount) for key, amount in amounts.items() if amount and amount.limited}
        | devices,
    }


def resource_notes(resources: Resources) -> list[str]:
    """What the task log should say about choices that the file did not make."""
    if not (gpus := resources.accelerators):
        return []
    notes = [
        f"Each rank asks for {gpus.count} of {gpus.resource}. The name {gpus.name} does not choose the node: "
        "on a cluster with several kinds of GPU, use a Kueue queue for that."
    ]
    requests = container_resources(resources)["requests"]
    for key, given, kind in (("cpus", resources.cpus, "cpu"), ("memory", resources.memory, "memory")):
        if given is None:
            notes.append(
                f"resources.{key} is not set, so each rank requests {requests[kind]}, with no limit."
            )
    return notes
