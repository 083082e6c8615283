"""These models describe SkyPilot's `service`, and translate it to the equivalent `serving`."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from airflow_provider_konduktor._core.spec import serving
from airflow_provider_konduktor._core.spec.sections import Issue, Problems, Section
from airflow_provider_konduktor._core.spec.serving import Body, Headers, Port, Replicas, Timeout, UrlPath

NO_BALANCER = "a Kubernetes Service spreads the requests"


def _not_zero(value: object) -> object:
    if str(value) == "0":
        raise ValueError(
            "is 0, but no load balancer of SkyPilot's is here to start a first replica. Give 1 or more, or "
            "use serving with min_replicas: 0, and schedule or request_rate"
        )
    return value


AtLeastOne = Annotated[Replicas, BeforeValidator(_not_zero)]


class ReadinessProbe(Section):
    shorthand = "path"
    ignored = dict.fromkeys(
        ("endpoint_probe_interval_seconds", "consecutive_failure_threshold_timeout"),
        "the kubelet probes the pods. Use serving and its probe",
    )

    path: UrlPath = "/"
    initial_delay_seconds: Timeout | None = Field(None, description="Added to the 1 h startup limit.")
    timeout_seconds: Timeout | None = None
    post_data: Body | None = Field(None, description="Same as serving.smoke.body.")
    headers: Headers = {}

    @property
    def is_smoke(self) -> bool:
        """Return whether the probe has a body or headers, and so must run as a smoke test.

        The kubelet cannot send a body, or a header that contains a secret.
        """
        return self.post_data is not None or bool(self.headers)


class ReplicaPolicy(Section):
    ignored = (
        {"target_qps_per_replica": "Kubernetes does not count requests. Use serving, with request_rate"}
        | dict.fromkeys(
            ("upscale_delay_seconds", "downscale_delay_seconds", "num_overprovision"),
            "it tunes SkyPilot's own autoscaler",
        )
        | dict.fromkeys(
            ("base_ondemand_fallback_replicas", "dynamic_ondemand_fallback", "spot_placer"),
            "the cluster decides what kind of node a pod gets",
        )
    )

    min_replicas: AtLeastOne
    max_replicas: Replicas | None = None

    @model_validator(mode="after")
    def _check_replica_range(self) -> Self:
        if self.max_replicas and self.max_replicas < self.min_replicas:
            raise Problems([(("max_replicas",), f"is below min_replicas ({self.min_replicas}).")])
        return self


class SkyService(Section):
    ignored = {
        "load_balancing_policy": NO_BALANCER,
        "load_balancer": NO_BALANCER,
        "controller_resources": "there is no controller of services",
    }
    refused = {"tls": "needs SkyPilot's load balancer. End TLS at an Ingress or a Gateway, and remove it"}

    readiness_probe: ReadinessProbe = Field(default_factory=ReadinessProbe)
    replicas: AtLeastOne | None = None
    replica_policy: ReplicaPolicy | None = None
    ports: Port | None = Field(None, description="By default the one under resources.ports.")
    port: Port | None = Field(None, description="The older spelling of ports.")

    @model_validator(mode="after")
    def _has_one_count(self) -> Self:
        if self.replicas and self.replica_policy:
            raise Problems([(("replicas",), "and replica_policy both set the count. Keep one.")])
        return self

    def own_warnings(self) -> Iterator[Issue]:
        if self.readiness_probe.is_smoke:
            yield (
                ("readiness_probe",),
                "has post_data or headers, so each pod must pass it once. After that an open port will do.",
            )

    def as_serving(self) -> serving.Serving:
        probe = self.readiness_probe
        policy = self.replica_policy
        # SkyPilot's delay starts when setup ends, and our limit before the files arrive, so the two add up.
        delay = probe.initial_delay_seconds or 0
        startup = min(serving.Probe().startup_seconds + delay, serving.WEEK_SECONDS)
        limits = {"startup_seconds": startup, "timeout_seconds": probe.timeout_seconds}
        smoke = None
        if probe.is_smoke:
            request = {"path": probe.path, "body": probe.post_data, "headers": probe.headers}
            smoke = serving.Smoke.model_validate(request | {"timeout_seconds": probe.timeout_seconds})
        return serving.Serving.model_construct(
            min_replicas=policy.min_replicas if policy else self.replicas,
            max_replicas=policy.max_replicas if policy else None,
            ports=self.ports or self.port,
            probe=serving.Probe.model_validate(limits | {"path": None if smoke else probe.path}),
            smoke=smoke,
        )
