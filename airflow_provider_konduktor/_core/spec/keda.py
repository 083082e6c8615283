"""These models describe the keys under `serving` that become the triggers of a KEDA ScaledObject."""

import re
import zoneinfo
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from airflow_provider_konduktor._core.spec import fields
from airflow_provider_konduktor._core.spec.fields import MAX_REPLICAS, accepts, whole_number
from airflow_provider_konduktor._core.spec.sections import Problems, Section, closest


def _cron(value: object) -> str:
    parts = fields.one_line(value).split()
    if len(parts) != 5 or not all(re.fullmatch(r"[\w*/,?-]+", part, re.A) for part in parts):
        raise ValueError(f'is "{value}". Give a cron expression of five fields, such as "0 8 * * 1-5"')
    return " ".join(parts)


def _timezone(value: object) -> str:
    known = zoneinfo.available_timezones() | {"UTC"}
    if (name := fields.one_line(value)) not in known:
        example = closest(name, known) or "Europe/Berlin"
        raise ValueError(f'is "{name}". Give an IANA time zone, such as {example}')
    return name


def _address(value: object) -> str:
    url = urlsplit(text := fields.one_line(value))
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("must be a URL, such as http://prometheus.monitoring.svc:9090")
    if url.username or url.password:
        raise ValueError(
            "holds a login, which every reader of the ScaledObject would see. Use authentication"
        )
    return text.rstrip("/")


def _query(value: object) -> str:
    if not (text := str(fields.text(value)).strip()):
        raise ValueError("is empty. Give a PromQL query")
    return text


def _target(value: object) -> str:
    if not (re.fullmatch(r"\d{1,9}(\.\d{1,3})?", text := fields.text(value), re.A) and float(text) > 0):
        raise ValueError(f'is "{text}". Give a number above 0, such as 70 or 0.5')
    return text


Cron = Annotated[str, BeforeValidator(_cron)]
Target = Annotated[str, BeforeValidator(_target), accepts("number", "string")]


class Schedule(Section):
    start: Cron = Field(description="When the pods start, as a cron expression.")
    end: Cron = Field(description="When they are no longer needed.")
    timezone: Annotated[str, BeforeValidator(_timezone)] = Field("UTC", description="An IANA time zone.")
    min_replicas: Annotated[int, whole_number(1, MAX_REPLICAS)] = Field(
        1, description="The least number of pods between start and end."
    )

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if self.start == self.end:
            raise Problems([(("end",), "is the same as start.")])
        return self


class RequestRate(Section):
    prometheus: Annotated[str, BeforeValidator(_address)] = Field(description="Its URL, as KEDA reaches it.")
    query: Annotated[str, BeforeValidator(_query)] = Field(
        description="PromQL for the requests per second that the gateway gets for this server."
    )
    target: Target = Field(description="The requests per second that one pod should get.")
    authentication: Annotated[str, BeforeValidator(fields.one_line)] | None = Field(
        None, description="The name of a KEDA TriggerAuthentication with a bearer token for Prometheus."
    )
