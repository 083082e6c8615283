"""This module renders a server's HTTPRoute."""

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import GENERATED_ANNOTATION
from airflow_provider_konduktor._core.spec.deployment import KINDS, ROUTE
from airflow_provider_konduktor._core.spec.route import Route


def http_route(name: str, port: int, route: Route) -> Object:
    namespace, _, gateway = route.gateway.rpartition("/")
    parent = {"name": gateway, "namespace": namespace, "sectionName": route.listener}
    spec = {
        "parentRefs": [{key: value for key, value in parent.items() if value}],
        "hostnames": route.hostnames,
        "rules": [{"backendRefs": [{"name": name, "port": port, "weight": 100}]}],
    }
    metadata = {"name": name, "annotations": {GENERATED_ANNOTATION: "true"}}
    return {"apiVersion": KINDS[ROUTE][0], "kind": ROUTE, "metadata": metadata, "spec": spec}
