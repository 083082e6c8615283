"""Parse a connection's log store settings, and send requests to the store directly or by the API server."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from airflow_provider_konduktor._core.kube.client import Client, Headers
from airflow_provider_konduktor._core.kube.credentials import LOCAL_HOSTS
from airflow_provider_konduktor._core.kube.errors import ApiError, retrying
from airflow_provider_konduktor._core.timings import timings

VICTORIA_LOGS, LOKI = "victorialogs", "loki"
# Konduktor's clusters run the stores at these Services.
DEFAULT_URLS = {
    VICTORIA_LOGS: "service:victoria-logs/vls-victoria-logs-single-server:9428",
    LOKI: "service:loki/loki:3100",
}
SERVICE = re.compile(r"service:([a-z0-9-]+)/((?:https?:)?[a-z0-9-]+:[a-z0-9-]+)((?:/[\w-][\w.-]*)*)", re.A)
FIELD_NAMES = ("namespace", "pod", "container", "node")


@dataclass(frozen=True)
class StoreEndpoint:
    """The log_store fields of a connection. `fields` pairs some of FIELD_NAMES with the store's own names."""

    kind: str
    url: str
    tenant: str = ""
    secret: str = field(default="", repr=False)
    fields: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "StoreEndpoint | None":
        """Return the endpoint that a connection's fields describe, or None if they describe none.

        Raises ValueError with a message that continues a sentence whose subject is the connection.
        """
        if not any(key.startswith("log_store") for key in settings):
            return None
        keys = ("log_store", "log_store_url", "log_store_tenant", "log_store_secret")
        kind, url, tenant, secret = (str(settings.get(key, "")).strip() for key in keys)
        if (kind := kind.lower()) not in DEFAULT_URLS:
            raise ValueError(f"must have {' or '.join(DEFAULT_URLS)} as its log_store")
        url = (url or DEFAULT_URLS[kind]).rstrip("/")
        if not (SERVICE.fullmatch(url) or re.fullmatch(r"https?://[^\s@?#/]+(/[^\s?#]*)?", url)):
            # The message does not quote the URL, which may hold a password.
            raise ValueError(
                f"must have a log_store_url such as https://logs.example.com or {DEFAULT_URLS[kind]}. "
                "A password belongs in log_store_secret"
            )
        if secret and SERVICE.fullmatch(url):
            raise ValueError(
                "sets log_store_secret, which the API server's proxy would drop. Use an HTTP URL"
            )
        if not (secret + tenant).isprintable():
            raise ValueError("has a line break or a control code in its log_store_secret or log_store_tenant")
        if kind == VICTORIA_LOGS and not re.fullmatch(r"(\d+(:\d+)?)?", tenant, re.A):
            raise ValueError("must have AccountID:ProjectID as its log_store_tenant, such as 12:34")
        return cls(kind, url, tenant, secret, _parse_fields(settings.get("log_store_fields", {})))

    @property
    def service(self) -> tuple[str, str] | None:
        """Return the Service's namespace and its name with the port, or None if the store has a plain URL."""
        match = SERVICE.fullmatch(self.url)
        return (match[1], match[2]) if match else None

    async def get(self, client: Client, path: str, params: Mapping[str, Any], headers: Headers) -> bytes:
        """Return the body of a GET request to the store, with retries. Raise ApiError if it fails."""

        async def send() -> bytes:
            if not (match := SERVICE.fullmatch(self.url)):
                return await self._get_directly(path, params, dict(headers or {}))
            proxied = f"/api/v1/namespaces/{match[1]}/services/{match[2]}/proxy{match[3]}{path}"
            stream = client.stream(proxied, params, timings.log_store_read_timeout, headers)
            return b"".join([chunk async for chunk in stream])

        timeout = timings.log_store_retry_timeout if client.retry_timeout is None else client.retry_timeout
        return await retrying(timeout, log_retries=True)(send)

    async def _get_directly(self, path: str, params: Mapping[str, Any], headers: dict[str, str]) -> bytes:
        if self.secret:
            basic = f"Basic {base64.b64encode(self.secret.encode()).decode()}"
            headers["Authorization"] = basic if ":" in self.secret else f"Bearer {self.secret}"
        timeout = aiohttp.ClientTimeout(
            sock_connect=timings.connect, sock_read=timings.log_store_read_timeout
        )
        try:
            use_proxy = urlsplit(self.url).hostname not in LOCAL_HOSTS
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=use_proxy) as session,
                session.get(self.url + path, params=params, headers=headers) as response,
            ):
                body = await response.read()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # A bad URL or certificate gets the status 400 so that it is not retried.
            status = 400 if isinstance(error, ValueError | aiohttp.ClientConnectorCertificateError) else 0
            raise ApiError(f"No answer: {str(error) or type(error).__name__}", status) from None
        if response.status >= 400:
            remedy = " Check log_store_secret and log_store_tenant." if response.status in (401, 403) else ""
            message = " ".join(body[:500].decode(errors="replace").split()).rstrip(".")
            raise ApiError(f"It answered {response.status}: {message}.{remedy}", response.status)
        return body


def _parse_fields(fields: object) -> tuple[tuple[str, str], ...]:
    """Return log_store_fields as pairs. It is a mapping, or text such as "pod=pod_name, node=host"."""
    if not isinstance(fields, Mapping):
        fields = dict(pair.partition("=")[::2] for pair in str(fields).replace(",", " ").split())
    if not all(key in FIELD_NAMES and value and isinstance(value, str) for key, value in fields.items()):
        names = ", ".join(FIELD_NAMES)
        raise ValueError(f"must have log_store_fields such as pod=pod_name, for any of {names}")
    return tuple(fields.items())
