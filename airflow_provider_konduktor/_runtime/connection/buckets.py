"""Reach S3 and Google Cloud Storage with the credentials of one storage connection."""

from functools import cached_property
from pathlib import Path

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.spec.buckets import GS, S3, BucketUrl
from airflow_provider_konduktor._core.storage import copying
from airflow_provider_konduktor._core.storage.store import Store, Transfers, format_size
from airflow_provider_konduktor._runtime.connection.clouds import base
from airflow_provider_konduktor._runtime.connection.clouds.aws import Aws
from airflow_provider_konduktor._runtime.connection.clouds.gcp import Gcp
from airflow_provider_konduktor.exceptions import SpecError, StorageError

SCHEMES = {base.AWS_TYPE: S3, base.GCP_TYPE: GS}


class Buckets:
    """The object stores of AWS and Google Cloud.

    The worker's own identity is used for a cloud that the storage connection is not for.
    """

    def __init__(self, storage_conn_id: str | None, log: Logger) -> None:
        self.storage_conn_id = storage_conn_id
        self.log = log
        self._clouds: dict[str, base.Cloud] = {}
        self._stores: dict[str, Store] = {}

    def upload(self, source: Path, uri: str) -> str:
        """Do what `KonduktorStorageHook.upload` describes."""
        url = parse_url(uri)
        with base.errors_as(StorageError, f"upload {source}"):
            if source.is_dir():
                paths = copying.files_under(source)
                files = {path: url / path.relative_to(source).as_posix() for path in paths}
                links = (path for path in source.rglob("*") if path.is_symlink() and path not in files)
                if skipped := sorted(map(str, links))[:5]:
                    self.log.warning("Left out, as links to no file in the folder: %s.", ", ".join(skipped))
                if not files:
                    raise StorageError(f"{source} has no file to upload.")
            else:
                if uri.endswith("/") or not url.key:
                    url = url / source.name
                files = {source: url}
            size = copying.upload(self.store(url.scheme), files, url, Transfers(self.log))
        self.log.info("Uploaded %s to %s.", format_size(size), url)
        return str(url)

    @property
    def scheme(self) -> str | None:
        return SCHEMES[self._connection.conn_type] if self._connection else None

    def cloud(self, scheme: str) -> base.Cloud:
        if scheme not in self._clouds:
            connection = self._connection if scheme == self.scheme else None
            kind, conn_type = (Aws, base.AWS_TYPE) if scheme == S3 else (Gcp, base.GCP_TYPE)
            self._clouds[scheme] = kind(connection or base.CloudConnection("", conn_type))
        return self._clouds[scheme]

    def store(self, scheme: str) -> Store:
        if scheme not in self._stores:
            cloud = self.cloud(scheme)
            self.log.info("Airflow reaches %s:// with this identity: %s.", scheme, cloud.identity())
            self._stores[scheme] = cloud.connect()
        return self._stores[scheme]

    @cached_property
    def _connection(self) -> base.CloudConnection | None:
        """Return the storage connection, or raise if it does not exist.

        Amazon's own hook falls back to default credentials, which would silently act as someone else.
        """
        if self.storage_conn_id is None:
            return None
        try:
            found = BaseHook.get_connection(self.storage_conn_id)
        except AirflowNotFoundException:
            raise StorageError(f"Airflow has no connection named {self.storage_conn_id}.") from None
        base.check_conn_type(found, SCHEMES, StorageError)
        return base.CloudConnection.of(found)


def parse_url(uri: str) -> BucketUrl:
    try:
        return BucketUrl.parse(uri)
    except ValueError as error:
        raise SpecError(f"The URL {error}.") from None
