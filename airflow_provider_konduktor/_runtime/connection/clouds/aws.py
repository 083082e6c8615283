"""Use S3, and log in to EKS."""

import base64
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_provider_konduktor._core.kube.credentials import ManagedEndpoint
from airflow_provider_konduktor._core.manifests.inputs import PodAccess
from airflow_provider_konduktor._core.spec.buckets import S3, BucketUrl
from airflow_provider_konduktor._runtime.connection.clouds import base
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError, StorageError

# This maps botocore's name for the source of the credentials to ours.
KINDS = {
    "explicit": "connection keys",
    "env": "environment keys",
    "shared-credentials-file": "profile",
    "config-file": "profile",
    "sso": "SSO",
    "assume-role": "assumed role",
    "sts-assume-role": "assumed role",
    "assume-role-with-web-identity": "web identity",
    "custom-process": "credential process",
    "container-role": "container role",
    "iam-role": "instance role",
}


def _hook(connection: base.CloudConnection, kind: type[KonduktorError], region: str | None = None) -> Any:
    with base.requiring_extra("aws", kind):
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

    hook: Any = AwsBaseHook(aws_conn_id=connection.conn_id or None, region_name=region)
    hook.get_connection = lambda _: connection
    return hook


class Aws:
    """The credentials of an AWS connection and, after `connect`, its S3 store."""

    def __init__(self, connection: base.CloudConnection) -> None:
        self._connection = connection
        self._hook = _hook(connection, StorageError)
        with self._storage_errors("use AWS"):
            self._settings = self._hook.conn_config
            self._endpoint, self._region = self._endpoint_and_region()
        self._options = self._settings.extra_config.get("config_kwargs") or {}
        self._is_anonymous = self._options.get("signature_version") == "unsigned"

    def identity(self) -> base.StorageIdentity:
        if self._is_anonymous:
            return base.StorageIdentity("aws", "anonymous")
        with self._storage_errors("find AWS credentials"):
            if (found := self._session.get_credentials()) is None:
                raise ValueError("none were found. Give it keys, a profile or a role")
            kind = KINDS.get(found.method, found.method)
            profile = self._session.profile_name if kind in ("profile", "SSO", "credential process") else None
            # Do not read the token of refreshable credentials, since that would fetch one.
            expires = hasattr(found, "refresh_needed") or bool(found.token)
        return base.StorageIdentity("aws", kind, self._settings.role_arn or profile, expires)

    def pod_access(self, policy: str) -> PodAccess:
        settings = self._settings
        keys: tuple[str, ...] = ()
        # Keys that only assume a role are not the connection's identity, and the role's own keys expire.
        stored = settings.aws_access_key_id and not settings.role_arn
        may_copy = policy == base.COPY or (policy == base.FROM_CONNECTION and stored)
        if may_copy and not self._is_anonymous and not self.identity().expires:
            found = self._session.get_credentials()
            keys = (found.access_key, found.secret_key)
        with self._storage_errors("read the certificates to trust"):
            authority = Path(settings.verify).read_text() if isinstance(settings.verify, str) else None
        return PodAccess(
            S3,
            keys,
            self._is_anonymous,
            settings.extra_config.get("pod_endpoint_url") or self._endpoint,
            self._region,
            (self._options.get("s3") or {}).get("addressing_style") == "virtual",
            settings.verify is not False,
            authority,
        )

    def written_at(self, url: BucketUrl) -> datetime | None:
        with self._storage_errors(f"look for {url}"):
            try:
                written: datetime = self._client.head_object(Bucket=url.bucket, Key=url.key)["LastModified"]
            except self._client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (403, 404):
                    raise
                return None
        return written

    def renew(self, url: BucketUrl) -> None:
        location = {"Bucket": url.bucket, "Key": url.key}
        with self._storage_errors(f"write {url}"):
            # S3 refuses a copy onto itself that replaces nothing.
            self._client.copy_object(**location, CopySource=location, MetadataDirective="REPLACE")

    def list(self, url: BucketUrl) -> Iterator[tuple[str, int]]:
        with self._storage_errors(f"list {url}"):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=url.bucket, Prefix=url.key and f"{url.key}/"):
                yield from ((item["Key"], item["Size"]) for item in page.get("Contents", ()))

    def put(self, url: BucketUrl, data: bytes) -> None:
        with self._storage_errors(f"write {url}"):
            self._client.put_object(Bucket=url.bucket, Key=url.key, Body=data)

    def upload(self, path: Path, url: BucketUrl) -> None:
        with self._storage_errors(f"write {url}"):
            self._client.upload_file(str(path), url.bucket, url.key, Config=self._transfer)

    def download(self, url: BucketUrl, path: Path) -> None:
        with self._storage_errors(f"read {url}"):
            self._client.download_file(url.bucket, url.key, str(path), Config=self._transfer)

    def connect(self) -> "Aws":
        """Create the S3 client, which must happen before any other thread uses the store.

        A boto3 session is not safe to share between threads, but its client is.
        """
        from boto3.s3.transfer import TransferConfig
        from botocore.config import Config

        config = Config(retries={"mode": "standard", "max_attempts": 5}, max_pool_connections=16)
        if self._endpoint:  # Many stores that speak S3 refuse AWS's newer checksums.
            checksums = Config(
                request_checksum_calculation="when_required", response_checksum_validation="when_required"
            )
            config = config.merge(checksums)
        with self._storage_errors("use S3"):
            options = {"endpoint_url": self._endpoint, "verify": self._settings.verify}
            self._client: Any = self._session.client("s3", config=config.merge(self._hook.config), **options)
        self._transfer = TransferConfig(max_concurrency=3)
        return self

    def _endpoint_and_region(self) -> tuple[str | None, str | None]:
        """Return the store's URL, which is None for Amazon's own S3, and the region.

        A profile or an environment variable may set either.
        """
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config

        settings = self._settings
        session = boto3.Session(profile_name=settings.profile_name, region_name=settings.region_name)
        if not (url := settings.get_service_endpoint_url("s3")):
            url = session.client("s3", config=Config(signature_version=UNSIGNED)).meta.endpoint_url
            url = None if re.search(r"//s3[\w.-]*\.amazonaws\.com(\.cn)?$", url) else url
        return url, session.region_name

    @cached_property
    def _session(self) -> Any:
        return self._hook.get_session(region_name=self._hook.region_name)

    def _storage_errors(self, what: str) -> AbstractContextManager[None]:
        return base.errors_as(StorageError, f"{what} with {self._connection}")


@dataclass(frozen=True)
class EksCluster:
    """An EKS cluster, which is called to get its endpoint and a source of tokens.

    `cluster` is a name, or an ARN, which also gives the region.
    """

    cluster: str
    connection: base.CloudConnection

    def __call__(self) -> ManagedEndpoint:
        name = self.cluster.rpartition("/")[2]
        what = f"log in to the EKS cluster {name} with {self.connection}"
        with base.errors_as(ClusterError, what):
            region = self.cluster.split(":")[3] if ":" in self.cluster else None
            hook = _hook(self.connection, ClusterError, region)
            session, settings = hook.get_session(region_name=hook.region_name), hook.conn_config

            def client(service: str) -> Any:
                # Ignore the connection's endpoint for all services, which is usually an S3 store's.
                url = settings.get_service_config(service).get("endpoint_url")
                return session.client(service, endpoint_url=url, config=hook.config, verify=hook.verify)

            cluster = client("eks").describe_cluster(name=name)["cluster"]
            sts = client("sts")
            if not cluster.get("endpoint"):
                raise ValueError(f"it has no endpoint, and its status is {cluster.get('status')}")

        def add_cluster_header(request: Any, **_: object) -> None:
            request.headers["x-k8s-aws-id"] = name

        def token() -> str:
            """Return a signed request that the cluster sends to STS to identify us, valid for 15 minutes."""
            with base.errors_as(ClusterError, what):
                url = sts.generate_presigned_url("get_caller_identity", ExpiresIn=60, HttpMethod="GET")
            return "k8s-aws-v1." + base64.urlsafe_b64encode(url.encode()).decode().rstrip("=")

        sts.meta.events.register("before-sign.sts.GetCallerIdentity", add_cluster_header)
        return ManagedEndpoint(cluster["endpoint"], cluster["certificateAuthority"]["data"], token)
