"""A team's own Deployment manifest, and the objects that may come with it."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from airflow_provider_konduktor._core.spec.fields import Variables
from airflow_provider_konduktor._core.spec.object_validation import shaped
from airflow_provider_konduktor._core.spec.sections import Problems, Remark, Section
from airflow_provider_konduktor._core.spec.server_rules import name_problem
from airflow_provider_konduktor._core.spec.tree import dig

DEPLOYMENT, SERVICE, HPA = "Deployment", "Service", "HorizontalPodAutoscaler"
# Each kind's API, and the shape of its spec.
KINDS = {
    DEPLOYMENT: ("apps/v1", "V1DeploymentSpec"),
    SERVICE: ("v1", "V1ServiceSpec"),
    HPA: ("autoscaling/v2", "V2HorizontalPodAutoscalerSpec"),
}
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


class Document(Section):
    """`envs` is no field of a Deployment. It is where the operator's go."""

    api_version: str = Field(alias="apiVersion")
    kind: str
    metadata: Annotated[dict[str, Any], BeforeValidator(lambda value: shaped(value, "V1ObjectMeta"))]
    spec: dict[str, Any]
    envs: Variables = {}
    # What `kubectl get` prints has one.
    status: Any = None

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        api, shape = KINDS[self.kind]
        if self.api_version != api:
            raise Problems([(("apiVersion",), f'is "{self.api_version}". Give {api}.')])
        try:
            spec = shaped(self.spec, shape)
        except Problems as error:
            raise Problems((("spec", *path), text) for path, text in error.found) from None
        self.spec.clear()
        self.spec.update(spec)
        Problems.raise_any(self._problems())
        return self

    def _problems(self) -> Iterator[Remark]:
        if not self.metadata.get("name"):
            yield ("metadata", "name"), "is required, since each run updates the object of that name."
        elif self.kind != HPA and (problem := name_problem(self.name)):
            yield ("metadata", "name"), problem
        if self.kind != DEPLOYMENT and self.envs:
            yield ("envs",), f"is not a field of a {self.kind}."
        if self.spec.get("paused"):
            yield ("spec", "paused"), "would keep it from rolling out. Remove it."

    def remarks(self) -> Iterator[Remark]:
        containers = dig(self.spec, "template", "spec", "containers") or ()
        if containers and not any(each.keys() & {"readinessProbe", "startupProbe"} for each in containers):
            yield (
                ("spec", "template", "spec", "containers"),
                "has no readinessProbe, so a pod counts as ready, and gets traffic, the moment it starts.",
            )
        if dig(self.spec, "strategy", "type") == "Recreate":
            yield ("spec", "strategy"), "is Recreate, so nothing serves until the new pods are ready."


def mismatches(companion: Document, deployment: Document) -> Iterator[Remark]:
    if companion.metadata.get("namespace") not in (None, deployment.metadata.get("namespace")):
        yield ("metadata", "namespace"), "must be the Deployment's. Make them the same, or remove it."
    if companion.kind == HPA and dig(companion.spec, "scaleTargetRef", "name") != deployment.name:
        yield ("spec", "scaleTargetRef", "name"), f"must be {deployment.name}, the Deployment in this file."
    if companion.kind == SERVICE and (selector := companion.spec.get("selector")):
        template = deployment.spec["template"]
        labels = dig(template, "metadata", "labels") or {}
        for key in (key for key, value in selector.items() if labels.get(key) != value):
            yield (
                ("spec", "selector", key),
                "is not so on the Deployment's pods, so none would get a request.",
            )
        yield from _stray_targets(companion, template, str, "names no port of the Deployment's containers.")


def doubts(companion: Document, deployment: Document) -> Iterator[Remark]:
    """A container need not list the ports that it listens on."""
    template = deployment.spec["template"]
    if companion.kind == SERVICE and companion.spec.get("selector") and known_ports(template):
        text = "leads to a port that no container lists or probes. Check that one listens on it."
        yield from _stray_targets(companion, template, int, text)


def _stray_targets(service: Document, template: dict[str, Any], form: type, text: str) -> Iterator[Remark]:
    for index, port in enumerate(service.spec.get("ports", ())):
        key = "targetPort" if "targetPort" in port else "port"
        if isinstance(port.get(key), form) and port[key] not in known_ports(template):
            yield ("spec", "ports", index, key), text


def known_ports(template: dict[str, Any]) -> dict[str | int, int]:
    """Those that a pod lists or probes, by name and by number."""
    found: dict[str | int, int] = {}
    pod = template.get("spec", {})
    for container in (*pod.get("initContainers", ()), *pod.get("containers", ())):
        probed = (
            dig(container, probe, how, "port") for probe in PROBES for how in ("httpGet", "tcpSocket", "grpc")
        )
        found |= {each: each for each in probed if isinstance(each, int)}
        for port in (each for each in container.get("ports", ()) if "containerPort" in each):
            number = port["containerPort"]
            found |= {number: number, port.get("name", number): number}
    return found
