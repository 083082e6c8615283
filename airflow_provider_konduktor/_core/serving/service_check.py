"""Check that a Service reaches the pods during and after a rollout.

A Service is updated only once the rollout has succeeded, so until then the old Service serves the new pods.
"""

from collections.abc import Iterator

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.deployment import known_ports
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError


def check(live: Object, desired: Object, old_template: Object, new_template: Object) -> Iterator[str]:
    """Yield a warning if requests may fail during the rollout. Raise SpecError if they would afterwards."""
    name = desired["metadata"]["name"]
    old_ports, new_ports = known_ports(old_template), known_ports(new_template)
    if not selects(live, old_template):
        return
    before, after = _target_ports(live), _target_ports(desired)
    mismatch = advice = None
    for port in before.keys() & after.keys():
        # A targetPort may be a name. Both are resolved as the new pods would resolve them.
        current, future = new_ports.get(before[port], before[port]), new_ports.get(after[port], after[port])
        if current in new_ports and future not in new_ports:
            raise SpecError(
                f"The Service {name} would move from the pods' port {current} to {future}, which no "
                "container lists or probes. If one listens there, add it to that container's ports."
            )
        if current != future and (before[port] in old_ports or not old_ports):
            mismatch, advice = "port", "To avoid that, give targetPort a port's name, and keep that name"
    if not selects(live, new_template):
        mismatch, advice = "labels", "Keep the labels that it selects for one more rollout"
    if mismatch:
        yield (
            f"The Service {name} does not fit the new pods' {mismatch}, and changes only once all are ready. "
            f"Requests may fail until then. {advice}."
        )


def selects(service: Object | None, template: Object) -> bool:
    """Return whether the Service's selector matches the pods of this template."""
    selector = dig(service, "spec", "selector")
    return bool(selector and selector.items() <= (dig(template, "metadata", "labels") or {}).items())


def _target_ports(service: Object) -> dict[int, int | str]:
    return {port["port"]: port.get("targetPort", port["port"]) for port in service["spec"].get("ports", ())}
