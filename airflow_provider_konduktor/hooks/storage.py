"""Buckets, through Airflow's own `aws` and `google_cloud_platform` connections."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_konduktor._core.spec.buckets import GS, S3, BucketUrl
from airflow_provider_konduktor._core.storage import copying
from airflow_provider_konduktor._core.storage.store import Store, Transfers, size_text
from airflow_provider_konduktor._runtime.connection.clouds.aws import Aws
from airflow_provider_konduktor._runtime.connection.clouds.base import (
    AWS_TYPE,
    GCP_TYPE,
    Cloud,
    CloudConnection,
    StorageIdentity,
    failing_as,
)
from airflow_provider_konduktor._runtime.connection.clouds.gcp import Gcp
from airflow_provider_konduktor.exceptions import SpecError, StorageError

SCHEMES = {AWS_TYPE: S3, GCP_TYPE: GS}


class KonduktorStorageHook(BaseHook):
    """S3, any store that speaks it, and Google Cloud Storage.

    Args:
        storage_conn_id: An `aws` or `google_cloud_platform` connection. For a URL of the other cloud, or
            with None, the worker's own credentials are used.

    Raises:
        StorageError: From every method, if the connection or the store fails.
    """

    conn_name_attr = "storage_conn_id"

    def __init__(self, storage_conn_id: str | None = None) -> None:
        super().__init__()
        self.storage_conn_id = storage_conn_id
        self._clouds: dict[str, Cloud] = {}
        self._stores: dict[str, Store] = {}

    @classmethod
    def _logging_to(cls, log: Any, storage_conn_id: str | None) -> "KonduktorStorageHook":
        hook = cls(storage_conn_id)
        hook._log = log
        return hook

    def identity(self, uri: str | None = None) -> StorageIdentity:
        """The kind of credentials found: the connection's, or those that `uri` would be reached with."""
        if not (scheme := _url(uri).scheme if uri else self._scheme):
            raise SpecError("With no storage_conn_id, identity() needs a URL, such as s3://bucket.")
        return self._cloud(scheme).identity()

    def upload(self, path: str | os.PathLike[str], uri: str) -> str:
        """A file to the object `uri`, or under it if that ends in /. A folder's files under the prefix `uri`.

        Returns the URL of the object or the prefix.
        """
        source, url = Path(path), _url(uri)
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
            size = copying.upload(self._store(url.scheme), files, url, Transfers(self.log))
        self.log.info("Uploaded %s to %s.", size_text(size), url)
        return str(url)

    def download(self, uri: str, path: str | os.PathLike[str]) -> Path:
        """An object to the file `path`, or into it if that is a folder or ends in /. A prefix to that folder.

        Returns that file or folder.
        """
        url = _url(uri)
        with failing_as(StorageError, f"download {url}"):
            if os.fspath(path).endswith("/"):
                Path(path).mkdir(parents=True, exist_ok=True)
            return copying.download(self._store(url.scheme), url, Path(path), Transfers(self.log))

    @property
    def _scheme(self) -> str | None:
        return SCHEMES[self._connection.conn_type] if self._connection else None

    def _cloud(self, scheme: str) -> Cloud:
        if scheme not in self._clouds:
            own = self._connection if scheme == self._scheme else None
            kind: Any = Aws if scheme == S3 else Gcp
            self._clouds[scheme] = kind(own or CloudConnection("", AWS_TYPE if scheme == S3 else GCP_TYPE))
        return self._clouds[scheme]

    def _store(self, scheme: str) -> Store:
        if scheme not in self._stores:
            self.log.info(
                "Airflow reaches %s:// with this identity: %s.", scheme, self._cloud(scheme).identity()
            )
            self._stores[scheme] = self._cloud(scheme).connect()
        return self._stores[scheme]

    @cached_property
    def _connection(self) -> CloudConnection | None:
        """No fallback, which Amazon's own hook has: it would quietly act as someone else."""
        if self.storage_conn_id is None:
            return None
        try:
            found = self.get_connection(self.storage_conn_id)
        except AirflowNotFoundException:
            raise StorageError(f"Airflow has no connection named {self.storage_conn_id}.") from None
        if found.conn_type not in SCHEMES:
            raise StorageError(
                f"The connection {found.conn_id} has the type {found.conn_type}. "
                f"It must be {' or '.join(SCHEMES)}."
            )
        return CloudConnection.of(found)


def _url(uri: str) -> BucketUrl:
    try:
        return BucketUrl.parse(uri)
    except ValueError as error:
        raise SpecError(f"The URL {error}.") from None
