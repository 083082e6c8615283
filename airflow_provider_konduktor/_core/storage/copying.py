"""This module copies files to and from a bucket, with one object for each file."""

import os
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.storage.store import Store, Transfers
from airflow_provider_konduktor.exceptions import StorageError


def files_under(folder: Path) -> list[Path]:
    """Return the files under a folder, including links that point to a file inside the folder."""

    def fail(error: OSError) -> None:
        raise error

    paths = (Path(parent, name) for parent, _, names in os.walk(folder, onerror=fail) for name in names)
    return sorted(path for path in paths if is_file_in(path, folder))


def is_file_in(path: Path, folder: Path) -> bool:
    return path.is_file() and path.resolve().is_relative_to(folder.resolve())


def upload(store: Store, files: Mapping[Path, BucketUrl], prefix: BucketUrl, transfers: Transfers) -> int:
    """Upload each file to its URL, and return the total number of bytes."""

    def step(path: Path) -> int:
        store.upload(path, files[path])
        return sizes[path]

    sizes = {path: path.stat().st_size for path in files}
    transfers.run(f"Uploading to {prefix}", sum(sizes.values()), (partial(step, path) for path in files))
    return sum(sizes.values())


def download(store: Store, url: BucketUrl, target: Path, transfers: Transfers) -> Path:
    """Download an object or a prefix, and return the local path.

    An object goes to the file `target`, or into `target` if that is a folder. A prefix goes to the folder
    `target`.
    """

    def step(key: str, path: Path, size: int) -> int:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file is renamed into place once it is complete, so that no reader sees half of it.
        unfinished = path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            store.download(BucketUrl(url.scheme, url.bucket, key), unfinished)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        return size

    if url.key and store.written_at(url):
        target = target / url.key.rpartition("/")[2] if target.is_dir() else target
        step(url.key, target, 0)
        return target
    sizes = {key: size for key, size in store.list(url) if not key.endswith("/")}
    if not sizes:
        raise StorageError(f"There is no object at {url}, and none under it.")
    paths = {key: target / key[len(url.key) :].lstrip("/") for key in sizes}
    for key, path in paths.items():
        if not path.resolve().is_relative_to(target.resolve()):
            raise StorageError(f"The object {key} would land outside {target}, so nothing was downloaded.")
    steps = (partial(step, key, paths[key], size) for key, size in sizes.items())
    transfers.run(f"Downloading {url}", sum(sizes.values()), steps)
    return target
