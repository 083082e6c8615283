"""These models describe the keys under `serving`."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from airflow_provider_konduktor._core.spec import fields
from airflow_provider_konduktor._core.spec.fields import MAX_REPLICAS, accepts, whole_number
from airflow_provider_konduktor._core.spec.keda import RequestRate, Schedule, Target
from airflow_provider_konduktor._core.spec.resources import Seconds
from airflow_provider_konduktor._core.spec.route import Route
from airflow_provider_konduktor._core.spec.sections import Issue, Problems, Section
from airflow_provider_konduktor._core.spec.text import as_text

DEFAULT_PORT = 8000
# A HorizontalPodAutoscaler needs no metrics adapter for these. Their target is a percentage of the pods'
# requests.
RESOURCE_METRICS = ("cpu", "memory")
JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d{0,17})(\.\d{1,17})?([eE][+-]?\d{1,2})?", re.A)
WEEK_SECONDS = 7 * 24 * 3600


def _port(value: object) -> int:
    if len(ports := fields.as_list(value)) != 1:
        raise ValueError("must be the one port that the Service offers. Put others under resources.ports")
    return fields.number(ports[0], 1, 65535)


def _url_path(value: object) -> str:
    if not re.fullmatch(r"/[!-~]*", path := fields.one_line(value)):
        raise ValueError(f'is "{path}". Give a path that starts with / and has no spaces, such as /health')
    return path


def _restore_types(value: Any) -> Any:
    """Return the data with numbers and booleans restored, since the YAML reader gives only text."""
    if isinstance(value, dict):
        return {key: _restore_types(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_restore_types(each) for each in value]
    return json.loads(value) if isinstance(value, str) and JSON_SCALAR.fullmatch(value) else value


def _short_text(value: object) -> str:
    """Return text that is small enough to reach the pod in an environment variable."""
    if len((text := fields.text(value)).encode()) > 65_536:
        raise ValueError("is longer than the limit of 64 KiB")
    return text


def _body(value: object) -> str:
    return _short_text(as_text(value if isinstance(value, str) else _restore_types(value)))


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,256}", name, re.A):
        raise ValueError("is not the name of a header. Use letters, digits and -")
    return name


def _header_value(value: object) -> str:
    if value is None:
        raise ValueError("has no value")
    return fields.one_line(value)


def _metric(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w:.-]{0,252}", name := fields.text(value), re.A):
        raise ValueError(f'is "{name}". Give cpu, memory, or the name of a metric that the pods export')
    return name.lower() if name.lower() in RESOURCE_METRICS else name


def _one_of(*choices: str) -> BeforeValidator:
    """Return a validator that accepts these words in any case, and normalizes their case."""

    def check(value: object) -> str:
        for choice in choices:
            if choice.lower() == str(value).lower():
                return choice
        raise ValueError(f'is "{value}". Give {", ".join(choices[:-1])} or {choices[-1]}')

    return BeforeValidator(check)


Replicas = Annotated[int, whole_number(1, MAX_REPLICAS)]
Port = Annotated[int, BeforeValidator(_port), accepts("integer", "string", "array")]
Delay = Annotated[int, whole_number(0, WEEK_SECONDS)]
Timeout = Annotated[int, whole_number(1, WEEK_SECONDS)]
UrlPath = Annotated[str, BeforeValidator(_url_path)]
Body = Annotated[str, BeforeValidator(_body), accepts("string", "object", "array")]
Headers = dict[
    Annotated[str, AfterValidator(_header_name)],
    Annotated[str, BeforeValidator(_header_value), accepts(*fields.SCALAR)],
]


class Probe(Section):
    shorthand = "path"

    path: UrlPath | None = Field(None, description="Answers 2xx when ready. With none, an open port will do.")
    startup_seconds: Timeout = Field(3600, description="How long files, setup and loading may take.")
    timeout_seconds: Timeout = Field(10, description="How long one answer may take.")
    liveness_seconds: Delay = Field(300, description="Restart after this long with no answer. 0 is never.")


class Smoke(Section):
    shorthand = "path"

    path: UrlPath = Field(description="It must answer 2xx before the pod gets any traffic.")
    body: Body | None = Field(None, description="Makes the request a POST. A map is sent as JSON.")
    headers: Headers = Field({}, description="$NAME stands for a variable or a secret of the task.")
    expect: Annotated[str, BeforeValidator(_short_text), accepts(*fields.SCALAR)] | None = Field(
        None, description="Text that the answer must hold."
    )
    timeout_seconds: Seconds = Field(120, description="How long the answer may take.")


class Serving(Section):
    min_replicas: Annotated[int, whole_number(0, MAX_REPLICAS)] | None = Field(
        None, description="By default max_replicas, or else 1. 0 needs schedule or request_rate."
    )
    max_replicas: Replicas | None = Field(None, description="If above min_replicas, it is autoscaled.")
    ports: Port | None = Field(None, description="The one port that it serves on. By default 8000.")
    probe: Probe = Field(default_factory=Probe, description="How to tell that a pod is ready, and alive.")
    smoke: Smoke | None = Field(None, description="A test request that each new pod must pass.")
    rollout: Annotated[Literal["surge", "replace"], _one_of("surge", "replace")] = Field(
        "surge", description="replace stops an old pod first, so it needs no spare GPU."
    )
    min_ready_seconds: Delay = Field(0, description="How long a new pod must stay ready before it counts.")
    drain_seconds: Delay = Field(10, description="How long an old pod keeps serving as traffic moves.")
    service_type: Annotated[
        Literal["ClusterIP", "NodePort", "LoadBalancer"], _one_of("ClusterIP", "NodePort", "LoadBalancer")
    ] = Field("ClusterIP", description="The last two open it to callers outside the cluster.")
    service_annotations: dict[
        Annotated[str, AfterValidator(fields.label_key)],
        Annotated[str, BeforeValidator(_header_value), accepts(*fields.SCALAR)],
    ] = Field({}, description="Such as those that make a cloud's load balancer internal.")
    autoscaler: Annotated[Literal["auto", "hpa", "external"], _one_of("auto", "hpa", "external")] = Field(
        "auto", description="hpa never uses AIBrix. external leaves scaling to a tool such as KEDA."
    )
    metric: Annotated[str, BeforeValidator(_metric)] | None = Field(None, description="What to scale on.")
    target: Target | None = Field(
        None, description="The metric's target average. For cpu and memory, a percentage of the request."
    )
    schedule: Schedule | None = Field(None, description="The hours in which KEDA keeps pods up.")
    request_rate: RequestRate | None = Field(None, description="The gateway's metric that KEDA scales on.")
    idle_seconds: Timeout = Field(300, description="How long KEDA waits before it stops the last pod.")
    route: Route | None = Field(None, description="Gives the server an address at a Gateway.")

    @property
    def min_count(self) -> int:
        return (self.max_replicas or 1) if self.min_replicas is None else self.min_replicas

    @property
    def max_count(self) -> int:
        return self.max_replicas or self.min_count or 1

    @property
    def needs_autoscaler(self) -> bool:
        return self.max_count > self.min_count and self.autoscaler != "external"

    @property
    def uses_keda(self) -> bool:
        return bool(self.schedule or self.request_rate)

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.max_count < self.min_count:
            raise Problems([(("max_replicas",), f"is below min_replicas ({self.min_count}).")])
        if not self.min_count and self.needs_autoscaler and not self.uses_keda:
            text = "is 0, so something has to start the first pod. Add schedule or request_rate."
            raise Problems([(("min_replicas",), text)])
        Problems.raise_any(self._keda_problems() if self.uses_keda else ())
        return self

    def _keda_problems(self) -> Iterator[Issue]:
        key = "schedule" if self.schedule else "request_rate"
        if self.autoscaler != "auto":
            yield ("autoscaler",), f"is {self.autoscaler}, and {key} needs KEDA. Remove one of them."
        elif not self.needs_autoscaler:
            yield (key,), "cannot change a fixed count. Set min_replicas below max_replicas."
        elif self.schedule and not self.min_count < self.schedule.min_replicas <= self.max_count:
            allowed = f"above min_replicas ({self.min_count}), up to max_replicas ({self.max_count})"
            yield ("schedule", "min_replicas"), f"is {self.schedule.min_replicas}. Give a number {allowed}."
        if self.metric and self.metric not in RESOURCE_METRICS:
            yield ("metric",), f"must be cpu or memory beside {key}."

    def own_warnings(self) -> Iterator[Issue]:
        is_external = self.autoscaler == "external"
        cause = "autoscaler is external" if is_external else "the count of replicas is fixed"
        for key in ("metric", "target"):
            if getattr(self, key) and not self.needs_autoscaler:
                yield (key,), f"is ignored: {cause}."
        if "idle_seconds" in self.model_fields_set and (self.min_count or is_external):
            yield ("idle_seconds",), "is ignored: it is for a server that KEDA scales to 0."
        if self.uses_keda and self.target and not self.metric:
            yield ("target",), "is ignored without metric."
        is_only_scheduled = self.schedule and not (self.metric or self.request_rate)
        if self.schedule and is_only_scheduled and self.schedule.min_replicas < self.max_count:
            yield (
                ("max_replicas",),
                "is never reached. Add request_rate or metric, or raise schedule.min_replicas.",
            )
        if is_external and self.max_count > max(self.min_count, 1):
            yield ("max_replicas",), "is ignored: autoscaler is external, so set the limit there."
