"""Requests to the API server, as plain JSON."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import aiohttp

from airflow_provider_konduktor._core.kube.credentials import ConnectionInfo, Credentials, CredentialSource
from airflow_provider_konduktor._core.kube.error_redaction import redacted
from airflow_provider_konduktor._core.kube.errors import ApiError, error_from_response, retrying
from airflow_provider_konduktor._core.manifests.conventions import AIBRIX_API, JOBSET_API, Object
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

ROOTS = {
    "JobSet": f"/apis/{JOBSET_API}",
    "Job": "/apis/batch/v1",
    "RuntimeClass": "/apis/node.k8s.io/v1",
    "HorizontalPodAutoscaler": "/apis/autoscaling/v2",
    "PodAutoscaler": f"/apis/{AIBRIX_API}",
    **dict.fromkeys(("Deployment", "ReplicaSet"), "/apis/apps/v1"),
    **dict.fromkeys(("Event", "Node", "Pod", "Secret", "Service"), "/api/v1"),
}
# Kueue's releases serve different versions, so the server is asked which.
GROUPS = dict.fromkeys(("LocalQueue", "ResourceFlavor", "Workload"), "/apis/kueue.x-k8s.io")
IN_NO_NAMESPACE = ("Node", "ResourceFlavor", "RuntimeClass")
PAGE_SIZE = 500
# By default the API server queues 300 requests of one service account, and answers 429 to the rest.
WATCHES_OPENING_AT_ONCE = 20
METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}
JSON_PATCH = {"Content-Type": "application/json-patch+json"}
MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}
APPLY_PATCH = {"Content-Type": "application/apply-patch+yaml"}
STRICT = {"fieldValidation": "Strict"}
FIELD_MANAGER = "airflow-provider-konduktor"


class Client:
    def __init__(self, access: CredentialSource, credentials: Credentials | None = None) -> None:
        self._credentials = credentials or Credentials(access)
        self._roots = dict(ROOTS)
        # How long a request is tried for, unless its caller says. A person will not wait as a task does.
        self.retry_timeout: float | None = None
        # For answers that are worth keeping for as long as the client is.
        self.memory: dict[object, Any] = {}
        self.opening_watches = asyncio.Semaphore(WATCHES_OPENING_AT_ONCE)
        self._has_logged_in = False
        self._rejected_since: float | None = None
        self._requests = aiohttp.ClientSession(json_serialize=_serialize)
        # Watches and logs hold their connections for long, and must never starve a delete.
        self._streams = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def close(self) -> None:
        try:
            await self._requests.close()
        finally:
            await self._streams.close()

    def trust_credentials(self) -> None:
        """They are known to have worked, though not yet for this client."""
        self._has_logged_in = True

    async def default_namespace(self) -> str:
        login, _ = await self._credentials.get()
        return login.namespace

    async def context(self) -> str | None:
        """The kubeconfig's that is in use, or None for a pod's own credentials."""
        login, _ = await self._credentials.get()
        return login.context

    async def path(
        self, kind: str, namespace: str | None, name: str = "", retry_timeout: float | None = None
    ) -> str:
        """With None for `namespace`, that of every one."""
        if kind not in self._roots:
            group = await self.request("GET", GROUPS[kind], retry_timeout=retry_timeout)
            self._roots[kind] = f"/apis/{group['preferredVersion']['groupVersion']}"
        within = (
            "" if kind in IN_NO_NAMESPACE or namespace is None else f"/namespaces/{quote(namespace, safe='')}"
        )
        plural = kind.lower() + ("es" if kind.endswith("s") else "s")
        return f"{self._roots[kind]}{within}/{plural}/{quote(name, safe='')}".rstrip("/")

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        params: Mapping[str, Any] | None = None,
        retry_timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Object:
        async def once() -> Object:
            limits = aiohttp.ClientTimeout(sock_connect=10, sock_read=timings.api_read_timeout)
            options = {"params": params, "timeout": limits, "json": body}
            async with self._open(self._requests, method, path, headers or {}, options) as response:
                return parse(await response.read())

        seconds = next(
            each
            for each in (retry_timeout, self.retry_timeout, timings.api_retry_timeout)
            if each is not None
        )
        return await retrying(seconds, log_retries=True)(once)

    async def find(
        self, kind: str, namespace: str, name: str, retry_timeout: float | None = None
    ) -> Object | None:
        if not name.strip("."):  # Such a path would mean the whole collection, or its parent.
            return None
        try:
            return await self.request(
                "GET", await self.path(kind, namespace, name), retry_timeout=retry_timeout
            )
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list(
        self,
        kind: str,
        namespace: str | None,
        selector: str = "",
        retry_timeout: float | None = None,
        fields: str = "",
        metadata_only: bool = False,
        page_size: int = PAGE_SIZE,
        keep: Callable[[Object], Object] = lambda item: item,
    ) -> tuple[list[Object], str]:
        """What to `keep` of every page's objects, and the version to watch from."""
        items: list[Object] = []
        path, headers = (
            await self.path(kind, namespace, "", retry_timeout),
            METADATA_ONLY if metadata_only else {},
        )
        params = {"limit": page_size, "labelSelector": selector, "fieldSelector": fields, "continue": ""}
        while True:
            try:
                page = await self.request("GET", path, None, params, retry_timeout, headers)
            except ApiError as error:
                if error.status != 410 or not params["continue"]:
                    raise
                items, params["continue"] = [], ""
                continue
            items += map(keep, page["items"] or ())
            params["continue"] = page["metadata"].get("continue")
            if not params["continue"]:
                return items, page["metadata"]["resourceVersion"]

    async def patch(
        self, kind: str, namespace: str, name: str, patch: object, retry_timeout: float | None = None
    ) -> Object:
        """A dict is a merge patch, and a list a JSON patch."""
        headers = MERGE_PATCH if isinstance(patch, dict) else JSON_PATCH
        return await self.request(
            "PATCH", await self.path(kind, namespace, name), patch, None, retry_timeout, headers
        )

    async def apply(self, item: Object, dry_run: bool = False) -> Object:
        """Server-side. A resourceVersion or a uid in its metadata is a precondition, which fails with 409."""
        path = await self.path(item["kind"], item["metadata"]["namespace"], item["metadata"]["name"])
        params = {"fieldManager": FIELD_MANAGER, "force": "true"} | STRICT
        params |= {"dryRun": "All"} if dry_run else {}
        return await self.request("PATCH", path, item, params, None, APPLY_PATCH)

    async def delete(self, kind: str, namespace: str, name: str, uid: str | None, propagation: str) -> None:
        """With a `uid`, that very object. One that has gone, or been replaced, is no error."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": propagation}
        try:
            await self.request("DELETE", await self.path(kind, namespace, name), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def stream(
        self, path: str, params: Mapping[str, Any], silence: float, headers: Mapping[str, str] | None = None
    ) -> AsyncGenerator[bytes, None]:
        """An empty chunk once the server has answered, and then the body as it arrives.

        It is not retried, since only the caller knows where to resume.
        """
        options = {"params": params, "timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=silence)}
        async with self._open(self._streams, "GET", path, headers or {}, options) as response:
            yield b""
            async for chunk in response.content.iter_any():
                yield chunk

    @asynccontextmanager
    async def _open(
        self,
        session: aiohttp.ClientSession,
        method: str,
        path: str,
        headers: Mapping[str, str],
        options: Mapping[str, Any],
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        for fresh_login in (False, True):
            login, auth_headers = await self._log_in()
            try:
                async with session.request(
                    method,
                    login.server + path,
                    headers={**auth_headers, **headers},
                    **options,
                    **login.options,
                ) as response:
                    error = await _refusal(method, path, response, options.get("json"))
                    if isinstance(error, ApiError) and error.status == 401:
                        self._credentials.reject(login)
                        if fresh_login:
                            raise self._rejection(error)
                        continue
                    if error:
                        raise error
                    self._has_logged_in, self._rejected_since = True, None
                    yield response
                    return
            except (aiohttp.ClientConnectorCertificateError, aiohttp.InvalidURL) as failure:
                raise ClusterError(f"Cannot use the API server at {login.server}: {failure}") from None
            except (aiohttp.ClientError, OSError) as failure:
                # Not the error's repr, which can hold the request's headers.
                cause = str(failure) or type(failure).__name__
                raise ApiError(f"No answer from the API server at {login.server}: {cause}") from None

    async def _log_in(self) -> tuple[ConnectionInfo, dict[str, str]]:
        try:
            return await self._credentials.get()
        except ClusterError as error:
            raise self._rejection(error) from None

    def _rejection(self, error: ClusterError) -> ClusterError:
        """Credentials that have worked get time to be renewed: a file may be rotating, a plugin failing."""
        self._rejected_since = self._rejected_since or time.monotonic()
        if self._has_logged_in and time.monotonic() - self._rejected_since < timings.api_retry_timeout:
            return ApiError(str(error))
        return error


def _serialize(body: object) -> str:
    """JSON that is YAML too, as an apply must be. YAML has no surrogate pairs, and no raw control codes."""
    return re.sub(
        "[\x7f-\uffff]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(body, ensure_ascii=False)
    )


def parse(data: bytes) -> Object:
    try:
        answer: Object = json.loads(data)
    except ValueError:
        raise ApiError("The API server's answer is not JSON. A proxy before it may be failing.") from None
    return answer


async def _refusal(
    method: str, path: str, response: aiohttp.ClientResponse, sent: object
) -> ClusterError | None:
    if response.status < 400:
        return None
    text, retry_after = await response.text(errors="replace"), response.headers.get("Retry-After", "")
    error = error_from_response(
        f"{method} {path}", response.status, text, retry_after, path.startswith(ROOTS["JobSet"])
    )
    error.args = (redacted(str(error), sent),)
    return error
