"""Whether a Service, which changes only once a rollout has succeeded, reaches the new pods until then."""

from airflow_provider_konduktor.manifests.conventions import Object, containers
from airflow_provider_konduktor.serving.record import Address
from airflow_provider_konduktor.spec.tree import dig


def gaps(found: dict[Address, Object], wanted: list[Object], deployment: Object) -> list[str]:
    """A warning for each Service that does not."""
    template, told = deployment["spec"]["template"], []
    ports = (port for each in containers(template["spec"]) for port in each.get("ports", ()))
    named = {each["name"]: each["containerPort"] for each in ports if "name" in each}
    for service in (each for each in wanted if each["kind"] == "Service"):
        name = service["metadata"]["name"]
        if not (selector := dig(found.get(("Service", name)), "spec", "selector")):
            continue
        now, then = _targets(found["Service", name], named), _targets(service, named)
        if not selector.items() <= template["metadata"]["labels"].items():
            cause, remedy = "labels", "Keep the labels that it selects for one more rollout"
        elif any(now[port] != then[port] for port in now.keys() & then.keys()):
            cause, remedy = "port", "To avoid that, give targetPort the name of the container's port"
        else:
            continue
        told.append(
            f"The Service {name} does not fit the new pods' {cause}, and changes only once all are ready. "
            f"Requests may fail until then. {remedy}."
        )
    return told


def _targets(service: Object, named: dict[str, int]) -> dict[int, int | str]:
    targets = {
        each["port"]: each.get("targetPort", each["port"]) for each in service["spec"].get("ports", ())
    }
    return {port: named.get(each, each) for port, each in targets.items()}
