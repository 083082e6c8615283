"""Use Google Cloud Storage, and log in to GKE."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from airflow_provider_konduktor._core.kube.credentials import ManagedEndpoint
from airflow_provider_konduktor._core.manifests.inputs import PodAccess
from airflow_provider_konduktor._core.spec.buckets import GS, BucketUrl
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.clouds import base
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError, StorageError

# This maps the module of the credentials' class to our name for their kind.
KINDS = {
    "google.oauth2.service_account": "service account key",
    "google.oauth2.credentials": "user",
    "google.auth.credentials": "anonymous",
    "google.auth.compute_engine.credentials": "attached service account",
    "google.auth.impersonated_credentials": "impersonated service account",
}
# Without the email scope, GKE knows a caller only by a number, so no RoleBinding to its address applies.
SCOPES = ("https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/userinfo.email")
FULL_NAME = "projects/p/locations/l/clusters/name"
CONTAINER_API = "https://container.googleapis.com"
CLUSTER = re.compile(r"(?:projects/([\w.:-]+)/(?:locations|zones)/)?([\w-]+)/(?:clusters/)?([\w-]+)", re.A)


def _hook(
    connection: base.CloudConnection, kind: type[KonduktorError], more_scopes: tuple[str, ...] = ()
) -> Any:
    with base.requiring_extra("gcp", kind):
        from airflow.providers.google.common.hooks.base_google import GoogleBaseHook

    class Hook(GoogleBaseHook):  # type: ignore[misc]
        @classmethod
        def get_connection(cls, conn_id: str) -> Any:
            return connection

        @property
        def scopes(self) -> list[str]:
            return list(dict.fromkeys((*super().scopes, *more_scopes)))

    return Hook(gcp_conn_id=connection.conn_id)


class Gcp:
    """The credentials of a Google Cloud connection and, after `connect`, its object store."""

    def __init__(self, connection: base.CloudConnection) -> None:
        self._connection = connection
        with self._storage_errors("use Google Cloud"):
            self._hook = _hook(connection, StorageError)

    def identity(self) -> base.StorageIdentity:
        with self._storage_errors("find Google's credentials"):
            found = self._hook.get_credentials()
        kind = KINDS.get(type(found).__module__, "federated identity")
        name = getattr(found, "service_account_email", None)
        expires = kind not in ("service account key", "anonymous")
        return base.StorageIdentity("gcp", kind, None if name == "default" else name, expires)

    def pod_access(self, policy: str) -> PodAccess:
        key = None if policy == base.SERVICE_ACCOUNT else self._key(may_read_file=policy == base.COPY)
        if key:
            # Airflow prefers a key file to a stored key, and either may only impersonate another account.
            identity = self.identity()
            if identity.expires or identity.name != key.get("client_email"):
                key = None
        keys = (json.dumps(key | {"private_key": key["private_key"].replace("\\n", "\n")}),) if key else ()
        return PodAccess(GS, keys, bool(self._field("is_anonymous")), self._field("pod_endpoint_url"))

    def _key(self, may_read_file: bool) -> dict[str, Any] | None:
        path, text = self._field("key_path"), self._field("keyfile_dict")
        with self._storage_errors("read the service account's key"):
            if path or not text:
                path = path or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
                text = Path(path).read_text() if path and may_read_file else None
            key: dict[str, Any] | None = json.loads(text) if isinstance(text, str) else text
        return key

    def _field(self, name: str) -> Any:
        extra = self._connection.extra_dejson
        return extra.get(name) or extra.get(f"extra__google_cloud_platform__{name}")

    def written_at(self, url: BucketUrl) -> datetime | None:
        from google.api_core.exceptions import Forbidden

        with self._storage_errors(f"look for {url}"):
            try:
                blob = self._client.bucket(url.bucket).get_blob(url.key)
            except Forbidden:
                return None
        return blob.time_created if blob else None

    def renew(self, url: BucketUrl) -> None:
        with self._storage_errors(f"write {url}"):
            bucket = self._client.bucket(url.bucket)
            bucket.copy_blob(self._blob(url), bucket, retry=self._retry)

    def list(self, url: BucketUrl) -> Iterator[tuple[str, int]]:
        with self._storage_errors(f"list {url}"):
            found = self._client.list_blobs(url.bucket, prefix=url.key and f"{url.key}/")
            yield from ((blob.name, blob.size) for blob in found)

    def put(self, url: BucketUrl, data: bytes) -> None:
        with self._storage_errors(f"write {url}"):
            self._blob(url).upload_from_string(data, "application/octet-stream", retry=self._retry)

    def upload(self, path: Path, url: BucketUrl) -> None:
        with self._storage_errors(f"write {url}"):
            blob = self._blob(url)
            blob.chunk_size = 16 << 20  # By default it reads 100 MiB at a time.
            blob.upload_from_filename(str(path), retry=self._retry)

    def download(self, url: BucketUrl, path: Path) -> None:
        with self._storage_errors(f"read {url}"):
            self._blob(url).download_to_filename(str(path))

    def connect(self) -> "Gcp":
        from google.cloud.storage import Client
        from google.cloud.storage.retry import DEFAULT_RETRY

        with self._storage_errors("use Google Cloud Storage"):
            credentials = self._hook.get_credentials()
            self._client: Any = Client(credentials=credentials, project=self._hook.project_id or None)
        # By default the client does not retry a write, but all of ours are idempotent.
        self._retry = DEFAULT_RETRY
        return self

    def _blob(self, url: BucketUrl) -> Any:
        return self._client.bucket(url.bucket).blob(url.key)

    def _storage_errors(self, what: str) -> AbstractContextManager[None]:
        return base.errors_as(StorageError, f"{what} with {self._connection}")


@dataclass(frozen=True)
class GkeCluster:
    """A GKE cluster, which is called to get its endpoint and a source of tokens.

    `cluster` is location/name, or the full resource name, which also gives the project.
    """

    cluster: str
    connection: base.CloudConnection

    def __call__(self) -> ManagedEndpoint:
        what = f"log in to the GKE cluster {self.cluster} with {self.connection}"
        with base.errors_as(ClusterError, what):
            if not (parts := CLUSTER.fullmatch(self.cluster)):
                raise ValueError(f"give gke_cluster as us-central1/name, or {FULL_NAME}")
            hook = _hook(self.connection, ClusterError, SCOPES)
            from google.auth.transport.requests import AuthorizedSession, Request

            credentials = hook.get_credentials()
            if not (project := parts[1] or hook.project_id):
                raise ValueError(f"it names no project. Give gke_cluster as {FULL_NAME}")
            # This is gcloud's own setting for a private endpoint.
            api = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_CONTAINER") or CONTAINER_API
            url = f"{api.rstrip('/')}/v1/projects/{project}/locations/{parts[2]}/clusters/{parts[3]}"
            with AuthorizedSession(credentials) as session:
                response = session.get(url, timeout=timings.gke_timeout)
            if not response.ok:
                body = " ".join(response.text.split())[:500]
                raise ValueError(f"GKE answered {response.status_code}: {body}")
            server, authority = _address(response.json())

        def token() -> str:
            with base.errors_as(ClusterError, what):
                if not credentials.valid:  # This becomes false a few minutes before the token expires.
                    credentials.refresh(Request())
            return str(credentials.token)

        return ManagedEndpoint(f"https://{server}", authority, token)


def _address(cluster: dict[str, Any]) -> tuple[str, str | None]:
    """Return the API server's host and its certificate authority.

    A cluster with no IP endpoint has a DNS endpoint, whose certificate is publicly trusted.
    """
    endpoints = cluster.get("controlPlaneEndpointsConfig")
    name = dig(endpoints, "dnsEndpointConfig", "endpoint")
    if name and not dig(endpoints, "ipEndpointsConfig", "enabled"):
        return name, None
    if not cluster.get("endpoint"):
        raise ValueError(f"it has no endpoint, and its status is {cluster.get('status')}")
    return cluster["endpoint"], cluster["masterAuth"]["clusterCaCertificate"]
