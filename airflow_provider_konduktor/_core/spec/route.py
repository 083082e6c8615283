"""This model describes `serving.route`."""

import ipaddress
import re
from contextlib import suppress
from typing import Annotated

from pydantic import BeforeValidator, Field

from airflow_provider_konduktor._core.spec import fields
from airflow_provider_konduktor._core.spec.fields import accepts
from airflow_provider_konduktor._core.spec.sections import Section

LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
NAME = rf"{LABEL}(\.{LABEL})*"
# The HTTPRoute's schema has this limit.
MAX_HOSTNAMES = 16


def _gateway(value: object) -> str:
    if not re.fullmatch(rf"({LABEL}/)?{NAME}", text := fields.one_line(value)):
        raise ValueError(f'is "{text}". Give the name of a Gateway, or namespace/name')
    return text


def _hostname(value: object) -> str:
    name = fields.one_line(value).lower().removesuffix(".")
    is_address = False
    with suppress(ValueError):
        is_address = bool(ipaddress.ip_address(name))
    if is_address or len(name) > 253 or not re.fullmatch(rf"(\*\.)?{NAME}", name):
        raise ValueError(f'has "{value}". Give a DNS name with no scheme or port, such as chat.example.com')
    return name


def _hostnames(value: object) -> list[str]:
    names = list(dict.fromkeys(map(_hostname, fields.as_list(value))))
    if not 0 < len(names) <= MAX_HOSTNAMES:
        raise ValueError(f"has {len(names)} names. Give from 1 to {MAX_HOSTNAMES}")
    return names


class Route(Section):
    gateway: Annotated[str, BeforeValidator(_gateway)] = Field(description="Its name, or namespace/name.")
    # A route with no hostnames would take the requests of every server that shares the Gateway.
    hostnames: Annotated[list[str], BeforeValidator(_hostnames), accepts("string", "array")] = Field(
        description="The DNS names that lead to the server."
    )
    listener: Annotated[str, BeforeValidator(fields.one_line)] | None = Field(
        None, description="The one listener of the Gateway to use, such as https. By default all that match."
    )
