"""Whether a Service, which changes only once a rollout has succeeded, reaches the pods before and after."""

from collections.abc import Iterator

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.spec.deployment import known_ports
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError


def check(live: Object, wanted: Object, old: Object, new: Object) -> Iterator[str]:
    """`old` and `new` are the pods' templates. Warns of a passing gap, and refuses a lasting one."""
    name, was_known, known = wanted["metadata"]["name"], known_ports(old), known_ports(new)
    if not selects(live, old):
        return
    before, after, gap = _targets(live), _targets(wanted), None
    for port in before.keys() & after.keys():
        now, then = (known.get(each[port], each[port]) for each in (before, after))
        if now in known and then not in known:
            raise SpecError(
                f"The Service {name} would move from the pods' port {now} to {then}, which no container "
                "lists or probes. If one listens there, add it to that container's ports."
            )
        if now != then and (before[port] in was_known or not was_known):
            gap = "port", "To avoid that, give targetPort a port's name, and keep that name"
    if not selects(live, new):
        gap = "labels", "Keep the labels that it selects for one more rollout"
    if gap:
        yield (
            f"The Service {name} does not fit the new pods' {gap[0]}, and changes only once all are ready. "
            f"Requests may fail until then. {gap[1]}."
        )


def selects(service: Object | None, template: Object) -> bool:
    selector = dig(service, "spec", "selector")
    return bool(selector and selector.items() <= (dig(template, "metadata", "labels") or {}).items())


def _targets(service: Object) -> dict[int, int | str]:
    return {each["port"]: each.get("targetPort", each["port"]) for each in service["spec"].get("ports", ())}
