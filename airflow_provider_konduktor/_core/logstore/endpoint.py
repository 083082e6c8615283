"""Where a log store is, and how a request gets there."""

import base64
import re
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, retrying
from airflow_provider_konduktor._core.timings import timings

VICTORIA_LOGS, LOKI = "victorialogs", "loki"
# Where Konduktor's clusters have them.
USUAL = {
    VICTORIA_LOGS: "service:victoria-logs/vls-victoria-logs-single-server:9428",
    LOKI: "service:loki/loki:3100",
}
SERVICE = re.compile(r"service:([a-z0-9-]+)/((?:https?:)?[a-z0-9-]+:[a-z0-9-]+)((?:/[\w-][\w.-]*)*)", re.A)
FIELD_NAMES = ("namespace", "pod", "container", "node")


@dataclass(frozen=True)
class StoreEndpoint:
    """The connection's log_store fields. `fields` renames some of FIELD_NAMES."""

    kind: str
    url: str
    tenant: str = ""
    secret: str = field(default="", repr=False)
    fields: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "StoreEndpoint | None":
        """Raises ValueError with words that follow the connection's name."""
        url, tenant, secret = (
            str(given.get(f"log_store_{key}", "")).strip() for key in ("url", "tenant", "secret")
        )
        if not any(key.startswith("log_store") for key in given):
            return None
        if (kind := str(given.get("log_store", "")).strip().lower()) not in USUAL:
            raise ValueError(f"must have {' or '.join(USUAL)} as its log_store")
        url = (url or USUAL[kind]).rstrip("/")
        if not (SERVICE.fullmatch(url) or re.fullmatch(r"https?://[^\s@?#/]+(/[^\s?#]*)?", url)):
            # Not quoted: it may hold a password.
            raise ValueError(
                f"must have a log_store_url such as https://logs.example.com or {USUAL[kind]}. "
                "A password belongs in log_store_secret"
            )
        if secret and SERVICE.fullmatch(url):
            raise ValueError(
                "sets log_store_secret, which the API server's proxy would drop. Give the store's URL"
            )
        if not (secret + tenant).isprintable():
            raise ValueError("has a line break or a control code in its log_store_secret or log_store_tenant")
        if kind == VICTORIA_LOGS and not re.fullmatch(r"(\d+(:\d+)?)?", tenant, re.A):
            raise ValueError("must have AccountID:ProjectID as its log_store_tenant, such as 12:34")
        return cls(kind, url, tenant, secret, _fields(given.get("log_store_fields", {})))

    @property
    def service(self) -> tuple[str, str] | None:
        """Its namespace, and its name with its port, if it is behind the API server's proxy."""
        found = SERVICE.fullmatch(self.url)
        return (found[1], found[2]) if found else None

    async def get(
        self, client: Client, path: str, params: Mapping[str, Any], headers: Mapping[str, str]
    ) -> bytes:
        """Raises ApiError."""

        async def once() -> bytes:
            if not (found := SERVICE.fullmatch(self.url)):
                return await self._get_directly(path, params, headers)
            proxied = f"/api/v1/namespaces/{found[1]}/services/{found[2]}/proxy{found[3]}{path}"
            async with aclosing(
                client.stream(proxied, params, timings.log_store_read_timeout, headers)
            ) as chunks:
                return b"".join([chunk async for chunk in chunks])

        return await retrying(
            timings.log_store_retry_timeout if client.retry_timeout is None else client.retry_timeout,
            log_retries=True,
        )(once)

    async def _get_directly(self, path: str, params: Mapping[str, Any], headers: Mapping[str, str]) -> bytes:
        basic = f"Basic {base64.b64encode(self.secret.encode()).decode()}"
        proof = (
            {"Authorization": basic if ":" in self.secret else f"Bearer {self.secret}"} if self.secret else {}
        )
        limits = aiohttp.ClientTimeout(sock_connect=10, sock_read=timings.log_store_read_timeout)
        try:
            afar = urlsplit(self.url).hostname not in ("localhost", "127.0.0.1", "::1")
            async with (
                aiohttp.ClientSession(timeout=limits, trust_env=afar) as session,
                session.get(self.url + path, params=params, headers={**headers, **proof}) as response,
            ):
                body = await response.read()
        except (aiohttp.ClientError, OSError, ValueError) as failure:
            hopeless = isinstance(failure, ValueError | aiohttp.ClientConnectorCertificateError)
            raise ApiError(f"No answer: {str(failure) or type(failure).__name__}", 400 * hopeless) from None
        if response.status >= 400:
            remedy = " Check log_store_secret and log_store_tenant." * (response.status in (401, 403))
            said = " ".join(body[:500].decode(errors="replace").split()).rstrip(".")
            raise ApiError(f"It answered {response.status}: {said}.{remedy}", response.status)
        return body


def _fields(given: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping):
        given = dict(each.partition("=")[::2] for each in str(given).replace(",", " ").split())
    if not all(key in FIELD_NAMES and value and isinstance(value, str) for key, value in given.items()):
        raise ValueError(
            f"must have log_store_fields such as pod=pod_name, for any of {', '.join(FIELD_NAMES)}"
        )
    return tuple(given.items())
