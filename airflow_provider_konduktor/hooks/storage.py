"""Use buckets through Airflow's own `aws` and `google_cloud_platform` connections."""

import os
from functools import cached_property
from pathlib import Path

from airflow.sdk import BaseHook

from airflow_provider_konduktor._core.storage import copying
from airflow_provider_konduktor._core.storage.store import Transfers
from airflow_provider_konduktor._runtime.connection.buckets import Buckets, parse_url
from airflow_provider_konduktor._runtime.connection.clouds.base import StorageIdentity, errors_as
from airflow_provider_konduktor.exceptions import SpecError, StorageError


class KonduktorStorageHook(BaseHook):
    """Upload to and download from S3, S3-compatible stores and Google Cloud Storage.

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

    @cached_property
    def _buckets(self) -> Buckets:
        return Buckets(self.storage_conn_id, self.log)

    def identity(self, uri: str | None = None) -> StorageIdentity:
        """Return which credentials are used for `uri`, or without a URL, which the connection has."""
        scheme = parse_url(uri).scheme if uri else self._buckets.scheme
        if not scheme:
            raise SpecError("With no storage_conn_id, identity() needs a URL, such as s3://bucket.")
        return self._buckets.cloud(scheme).identity()

    def upload(self, path: str | os.PathLike[str], uri: str) -> str:
        """Upload a file or a folder, and return the URL of the object or the prefix.

        A file goes to the object `uri`, or under it if `uri` ends in /. A folder's files go under `uri`.
        """
        return self._buckets.upload(Path(path), uri)

    def download(self, uri: str, path: str | os.PathLike[str]) -> Path:
        """Download an object or everything under a prefix, and return the file or the folder.

        An object is written to the file `path`, or into `path` if that is a folder or ends in /. The objects
        under a prefix are written to the folder `path`.
        """
        url = parse_url(uri)
        with errors_as(StorageError, f"download {url}"):
            if os.fspath(path).endswith("/"):
                Path(path).mkdir(parents=True, exist_ok=True)
            return copying.download(self._buckets.store(url.scheme), url, Path(path), Transfers(self.log))
