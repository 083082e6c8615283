"""Requests to the API server, as plain JSON."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import aiohttp
import tenacity

from airflow_provider_konduktor.cluster.credentials import Access, Credentials
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.manifests.conventions import JOBSET_API, Object

ROOTS = {"JobSet": f"/apis/{JOBSET_API}", "Pod": "/api/v1", "Secret": "/api/v1", "Service": "/api/v1"}
PATIENCE_SECONDS = 60.0
PAGE_SIZE = 500
NO_JOBSET_API = "The cluster has no JobSet API. Install the JobSet controller, 0.10.1 or later: https://jobset.sigs.k8s.io"


class ApiError(ClusterError):
    """A request failed. `status` is 0 if there was no answer."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def passing(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500


def path_of(kind: str, namespace: str, name: str = "") -> str:
    parts = (ROOTS[kind], "namespaces", quote(namespace, safe=""), f"{kind.lower()}s", quote(name, safe=""))
    return "/".join(parts).rstrip("/")


def retrying(patience: float) -> tenacity.AsyncRetrying:
    """The one retry rule: what may pass is tried again, with jitter, and no sooner than the server asks."""
    backoff = tenacity.wait_random_exponential(multiplier=0.2, max=10)

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        return getattr(error, "retry_after", 0) + backoff(state)

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.passing),
        stop=tenacity.stop_after_delay(patience),
        wait=wait,
        reraise=True,
    )


class Client:
    def __init__(self, access: Access) -> None:
        self._credentials = Credentials(access)
        self._requests = aiohttp.ClientSession()
        # Watches and logs hold their connections for long, and must never starve a delete.
        self._streams = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def close(self) -> None:
        await self._requests.close()
        await self._streams.close()

    async def default_namespace(self) -> str:
        login, _ = await self._credentials.get()
        return login.namespace

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        params: Mapping[str, Any] | None = None,
        patience: float = PATIENCE_SECONDS,
    ) -> Object:
        """A list as `body` is a JSON patch."""

        async def once() -> Object:
            timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=70)
            async with self._open(self._requests, method, path, params, timeout, body) as response:
                answer: Object = await response.json()
                return answer

        return await retrying(patience)(once)

    async def find(
        self, kind: str, namespace: str, name: str, patience: float = PATIENCE_SECONDS
    ) -> Object | None:
        try:
            return await self.request("GET", path_of(kind, namespace, name), patience=patience)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list(
        self, kind: str, namespace: str, selector: str = "", patience: float = PATIENCE_SECONDS
    ) -> tuple[list[Object], str]:
        """Every page's objects, and the version to watch from."""
        items: list[Object] = []
        params = {"limit": PAGE_SIZE, "labelSelector": selector, "continue": ""}
        while True:
            try:
                page = await self.request("GET", path_of(kind, namespace), params=params, patience=patience)
            except ApiError as error:
                if error.status != 410 or not params["continue"]:
                    raise
                items, params["continue"] = [], ""
                continue
            items += page["items"] or []
            params["continue"] = page["metadata"].get("continue")
            if not params["continue"]:
                return items, page["metadata"]["resourceVersion"]

    async def delete(self, kind: str, namespace: str, name: str, uid: str, propagation: str) -> None:
        """Delete that very object. One that has gone, or been replaced, is no error."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": propagation}
        try:
            await self.request("DELETE", path_of(kind, namespace, name), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def stream(
        self, path: str, params: Mapping[str, Any], silence: float
    ) -> AsyncGenerator[bytes, None]:
        """A response's body as it arrives. It is not retried, since only the caller knows where to resume."""
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=silence)
        async with self._open(self._streams, "GET", path, params, timeout) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    @asynccontextmanager
    async def _open(
        self,
        session: aiohttp.ClientSession,
        method: str,
        path: str,
        params: Mapping[str, Any] | None,
        limits: aiohttp.ClientTimeout,
        body: object = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        content = {"Content-Type": "application/json-patch+json"} if isinstance(body, list) else {}
        for fresh_login in (False, True):
            login, headers = await self._credentials.get()
            options: dict[str, Any] = {"params": params, "headers": headers | content, "timeout": limits}
            options |= login.options
            try:
                async with session.request(method, login.server + path, json=body, **options) as response:
                    if response.status == 401 and not fresh_login:
                        self._credentials.reject(login)
                        continue
                    if response.status >= 400:
                        raise _refusal(method, path, response, await response.text(errors="replace"))
                    yield response
                    return
            except (aiohttp.ClientConnectorCertificateError, aiohttp.InvalidURL) as error:
                raise ClusterError(f"Cannot use the API server at {login.server}: {error}") from None
            except (aiohttp.ClientError, OSError) as error:
                # Not the error's repr, which can hold the request's headers.
                cause = str(error) or type(error).__name__
                raise ApiError(f"No answer from the API server at {login.server}: {cause}") from None


def _refusal(method: str, path: str, response: aiohttp.ClientResponse, text: str) -> ClusterError:
    try:
        status = json.loads(text)
        message, named = status["message"], (status.get("details") or {}).get("name")
    except (ValueError, LookupError, TypeError):
        message, named = text.strip()[:500], None
    # A missing object is named. A missing API is not.
    if response.status == 404 and path.startswith(ROOTS["JobSet"]) and not named:
        return ClusterError(NO_JOBSET_API)
    retry_after = response.headers.get("Retry-After", "")
    return ApiError(
        f"The API server answered {response.status} to {method} {path}: {message}",
        response.status,
        int(retry_after) if retry_after.isdigit() else 0,
    )
