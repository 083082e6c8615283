"""Google Cloud Storage and GKE."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from airflow_provider_konduktor._core.kube.credentials import Endpoint
from airflow_provider_konduktor._core.manifests.inputs import PodAccess
from airflow_provider_konduktor._core.spec.buckets import GS, BucketUrl
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.clouds.base import (
    COPY,
    SERVICE_ACCOUNT,
    CloudConnection,
    StorageIdentity,
    failing_as,
    needing,
)
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError, StorageError

# By the module of the credentials' class.
KINDS = {
    "google.oauth2.service_account": "service account key",
    "google.oauth2.credentials": "user",
    "google.auth.credentials": "anonymous",
    "google.auth.compute_engine.credentials": "attached service account",
    "google.auth.impersonated_credentials": "impersonated service account",
}
# Without the second, GKE knows a caller only by a number, and no RoleBinding to its address applies.
SCOPES = ("https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/userinfo.email")
CLUSTER = re.compile(r"(?:projects/([\w.:-]+)/(?:locations|zones)/)?([\w-]+)/(?:clusters/)?([\w-]+)", re.A)


def _hook(connection: CloudConnection, kind: type[KonduktorError], more_scopes: tuple[str, ...] = ()) -> Any:
    with needing("gcp", kind):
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
    scheme = GS

    def __init__(self, connection: CloudConnection) -> None:
        self._connection = connection
        with self._trying("use Google Cloud"):
            self._hook = _hook(connection, StorageError)

    def identity(self) -> StorageIdentity:
        with self._trying("find Google's credentials"):
            found = self._hook.get_credentials()
        kind = KINDS.get(type(found).__module__, "federated identity")
        name = getattr(found, "service_account_email", None)
        lasts = kind in ("service account key", "anonymous")
        return StorageIdentity("gcp", kind, None if name == "default" else name, not lasts)

    def pod_access(self, policy: str) -> PodAccess:
        key = None if policy == SERVICE_ACCOUNT else self._key(of_the_worker=policy == COPY)
        # Airflow prefers a path to a key that it stores, and either may only open another account.
        if key and ((identity := self.identity()).expires or identity.name != key.get("client_email")):
            key = None
        keys = (json.dumps(key | {"private_key": key["private_key"].replace("\\n", "\n")}),) if key else ()
        return PodAccess(GS, keys, bool(self._field("is_anonymous")), self._field("pod_endpoint_url"))

    def _key(self, of_the_worker: bool) -> dict[str, Any] | None:
        path, text = self._field("key_path"), self._field("keyfile_dict")
        with self._trying("read the service account's key"):
            if path or not text:
                path = path or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
                text = Path(path).read_text() if path and of_the_worker else None
            key: dict[str, Any] | None = json.loads(text) if isinstance(text, str) else text
        return key

    def _field(self, name: str) -> Any:
        extra = self._connection.extra_dejson
        return extra.get(name) or extra.get(f"extra__google_cloud_platform__{name}")

    def written_at(self, url: BucketUrl) -> datetime | None:
        from google.api_core.exceptions import Forbidden

        with self._trying(f"look for {url}"):
            try:
                blob = self._client.bucket(url.bucket).get_blob(url.key)
            except Forbidden:
                return None
        return blob.time_created if blob else None

    def renew(self, url: BucketUrl) -> None:
        with self._trying(f"write {url}"):
            bucket = self._client.bucket(url.bucket)
            bucket.copy_blob(self._blob(url), bucket, retry=self._retry)

    def list(self, url: BucketUrl) -> Iterator[tuple[str, int]]:
        with self._trying(f"list {url}"):
            found = self._client.list_blobs(url.bucket, prefix=url.key and f"{url.key}/")
            yield from ((each.name, each.size) for each in found)

    def put(self, url: BucketUrl, data: bytes) -> None:
        with self._trying(f"write {url}"):
            self._blob(url).upload_from_string(data, "application/octet-stream", retry=self._retry)

    def upload(self, path: Path, url: BucketUrl) -> None:
        with self._trying(f"write {url}"):
            blob = self._blob(url)
            blob.chunk_size = 16 << 20  # Or it would read 100 MiB at a time.
            blob.upload_from_filename(str(path), retry=self._retry)

    def download(self, url: BucketUrl, path: Path) -> None:
        with self._trying(f"read {url}"):
            self._blob(url).download_to_filename(str(path))

    def connect(self) -> "Gcp":
        from google.cloud.storage import Client
        from google.cloud.storage.retry import DEFAULT_RETRY

        with self._trying("use Google Cloud Storage"):
            self._client: Any = Client(
                credentials=self._hook.get_credentials(), project=self._hook.project_id or None
            )
        # By default it does not repeat a write, and ours are all safe to.
        self._retry = DEFAULT_RETRY
        return self

    def _blob(self, url: BucketUrl) -> Any:
        return self._client.bucket(url.bucket).blob(url.key)

    def _trying(self, what: str) -> AbstractContextManager[None]:
        return failing_as(StorageError, f"{what} with {self._connection}")


@dataclass(frozen=True)
class GkeCluster:
    """`cluster` is location/name, or its full name, which gives the project too."""

    cluster: str
    connection: CloudConnection

    def __call__(self) -> Endpoint:
        what = f"log in to the GKE cluster {self.cluster} with {self.connection}"
        with failing_as(ClusterError, what):
            if not (parts := CLUSTER.fullmatch(self.cluster)):
                raise ValueError(
                    "give gke_cluster as us-central1/name, or projects/p/locations/l/clusters/name"
                )
            hook = _hook(self.connection, ClusterError, SCOPES)
            from google.auth.transport.requests import AuthorizedSession, Request

            credentials = hook.get_credentials()
            if not (project := parts[1] or hook.project_id):
                raise ValueError(
                    "it names no project. Give gke_cluster as projects/p/locations/l/clusters/name"
                )
            # gcloud's own setting, for a private endpoint.
            api = (
                os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_CONTAINER")
                or "https://container.googleapis.com"
            )
            url = f"{api.rstrip('/')}/v1/projects/{project}/locations/{parts[2]}/clusters/{parts[3]}"
            with AuthorizedSession(credentials) as session:
                answer = session.get(url, timeout=timings.gke_timeout)
            if not answer.ok:
                raise ValueError(f"GKE answered {answer.status_code}: {' '.join(answer.text.split())[:500]}")
            server, authority = _address(answer.json())

        def token() -> str:
            with failing_as(ClusterError, what):
                if not credentials.valid:  # That ends some minutes before the token does.
                    credentials.refresh(Request())
            return str(credentials.token)

        return Endpoint(f"https://{server}", authority, token)


def _address(cluster: dict[str, Any]) -> tuple[str, str | None]:
    """A cluster with no IP endpoint has a DNS one, whose certificate is public."""
    endpoints = cluster.get("controlPlaneEndpointsConfig")
    name = dig(endpoints, "dnsEndpointConfig", "endpoint")
    if name and not dig(endpoints, "ipEndpointsConfig", "enabled"):
        return name, None
    if not cluster.get("endpoint"):
        raise ValueError(f"it has no endpoint, and its status is {cluster.get('status')}")
    return cluster["endpoint"], cluster["masterAuth"]["clusterCaCertificate"]
