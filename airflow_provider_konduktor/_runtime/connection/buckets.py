"""Reach S3 and Google Cloud Storage with the credentials of one storage connection."""

from functools import cached_property
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.spec.buckets import GS, S3, BucketUrl
from airflow_provider_konduktor._core.storage import copying
from airflow_provider_konduktor._core.storage.store import Store, Transfers, format_size
from airflow_provider_konduktor._runtime.connection.clouds.aws import Aws
from airflow_provider_konduktor._runtime.connection.clouds.base import (
    AWS_TYPE,
    GCP_TYPE,
    Cloud,
    CloudConnection,
    failing_as,
)
from airflow_provider_konduktor._runtime.connection.clouds.gcp import Gcp
from airflow_provider_konduktor.exceptions import SpecError, StorageError

SCHEMES = {AWS_TYPE: S3, GCP_TYPE: GS}


class Buckets:
    """The object stores of both clouds. Where the connection is of no use, the worker's identity is used."""

    def __init__(self, storage_conn_id: str | None, log: Logger) -> None:
        self.storage_conn_id = storage_conn_id
        self.log = log
        self._clouds: dict[str, Cloud] = {}
        self._stores: dict[str, Store] = {}

    def upload(self, source: Path, uri: str) -> str:
        """Do what `KonduktorStorageHook.upload` describes."""
        url = parse_url(uri)
        with failing_as(StorageError, f"upload {source}"):
            if source.is_dir():
                paths = copying.files_under(source)
                files = {each: url / each.relative_to(source).as_posix() for each in paths}
                if links := sorted(
                    str(each) for each in source.rglob("*") if each.is_symlink() and each not in files
                ):
                    self.log.warning("Left out, as links to no file in the folder: %s.", ", ".join(links[:5]))
                if not files:
                    raise StorageError(f"{source} has no file to upload.")
            else:
                files = {source: (url := url / source.name if uri.endswith("/") or not url.key else url)}
            size = copying.upload(self.store(url.scheme), files, url, Transfers(self.log))
        self.log.info("Uploaded %s to %s.", format_size(size), url)
        return str(url)

    @property
    def scheme(self) -> str | None:
        return SCHEMES[self._connection.conn_type] if self._connection else None

    def cloud(self, scheme: str) -> Cloud:
        if scheme not in self._clouds:
            own = self._connection if scheme == self.scheme else None
            kind: Any = Aws if scheme == S3 else Gcp
            self._clouds[scheme] = kind(own or CloudConnection("", AWS_TYPE if scheme == S3 else GCP_TYPE))
        return self._clouds[scheme]

    def store(self, scheme: str) -> Store:
        if scheme not in self._stores:
            self.log.info(
                "Airflow reaches %s:// with this identity: %s.", scheme, self.cloud(scheme).identity()
            )
            self._stores[scheme] = self.cloud(scheme).connect()
        return self._stores[scheme]

    @cached_property
    def _connection(self) -> CloudConnection | None:
        """No fallback, which Amazon's own hook has: it would quietly act as someone else."""
        if self.storage_conn_id is None:
            return None
        try:
            found = BaseHook.get_connection(self.storage_conn_id)
        except AirflowNotFoundException:
            raise StorageError(f"Airflow has no connection named {self.storage_conn_id}.") from None
        if found.conn_type not in SCHEMES:
            raise StorageError(
                f"The connection {found.conn_id} has the type {found.conn_type}. "
                f"It must be {' or '.join(SCHEMES)}."
            )
        return CloudConnection.of(found)


def parse_url(uri: str) -> BucketUrl:
    try:
        return BucketUrl.parse(uri)
    except ValueError as error:
        raise SpecError(f"The URL {error}.") from None
