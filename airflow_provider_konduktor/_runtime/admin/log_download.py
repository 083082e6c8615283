"""Fetch a job's logs, into a folder, into a bucket or as lines."""

import itertools
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_konduktor._core.jobs.actions import lookup
from airflow_provider_konduktor._core.jobs.logs.download import FileFilter, download, file_of_rank
from airflow_provider_konduktor._core.jobs.logs.search import FoundJob, find_job
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.logstore.backends import create_store
from airflow_provider_konduktor._core.logstore.endpoint import StoreEndpoint
from airflow_provider_konduktor._core.logstore.store import LogStore
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.buckets import Buckets
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.exceptions import SpecError, StorageError


@dataclass(frozen=True)
class DownloadedLogs:
    """The result of a download.

    `location` is the job's own folder, or its prefix in a bucket, and `files` are the names in it.
    """

    name: str
    namespace: str
    location: str
    files: list[str]


def find(
    session: Session, ref: JobRef, log: Logger, since: float | None = None, use_store: bool = True
) -> FoundJob:
    """Find the job that `ref` names, among the existing JobSets and optionally in the log store."""
    lookback = since or timings.log_store_lookback
    endpoint = session.settings.log_store if use_store else None
    found = session.call(lambda client: find_job(client, _store(endpoint, client), ref, lookback))
    if found.name != ref.name:
        log.info("The latest job of that name is %s.", found.name)
    if found.store_error:
        log.warning("Only what the pods still have is read. %s", found.store_error)
    return found


def save(
    session: Session,
    ref: JobRef,
    destination: str | os.PathLike[str] | None,
    storage_conn_id: str | None,
    since: float | None,
    store_delay: float,
    log: Logger,
) -> DownloadedLogs:
    target = _target(session, destination)
    if store_delay and session.settings.log_store and not session.call(lookup.find_jobset, ref):
        log.info("Its pods may be gone, so the log store gets %g s to take in their last lines.", store_delay)
        time.sleep(store_delay)
    found = find(session, ref, log, since)
    if isinstance(target, Path):
        location, files = _download_to_folder(session, found, target, log)
    else:
        storage = Buckets(storage_conn_id or session.settings.storage_conn_id, log)
        location, files = _download_to_bucket(session, found, target, storage, log)
    log.info("The logs of %s are in %s: %s.", found.name, location, _summarize(files))
    return DownloadedLogs(found.name, found.namespace, location, files)


def _folder_names(job: str) -> Iterator[str]:
    """Yield the folder names to try, in order.

    A later download may lack lines that an earlier one has, so each gets a folder of its own.
    """
    return itertools.chain([job], (f"{job}.{number}" for number in itertools.count(2)))


def _download_to_folder(
    session: Session, found: FoundJob, parent: Path, log: Logger
) -> tuple[str, list[str]]:
    with _writing_to(parent / found.name):
        parent.mkdir(parents=True, exist_ok=True)
        for name in _folder_names(found.name):
            folder = parent / name
            with suppress(FileExistsError):
                folder.mkdir()
                break
    try:
        return str(folder), _fetch_all(session, found, folder, log)
    finally:
        with suppress(OSError):  # This removes the folder only if it is still empty.
            folder.rmdir()


def _download_to_bucket(
    session: Session, found: FoundJob, parent: BucketUrl, storage: Buckets, log: Logger
) -> tuple[str, list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        files = _fetch_all(session, found, Path(scratch), log)
        store = storage.store(parent.scheme)
        prefixes = (parent / name for name in _folder_names(found.name))
        unused = next(url for url in prefixes if not any(store.written_at(url / file) for file in files))
        return storage.upload(Path(scratch), str(unused)), files


def _fetch_all(session: Session, found: FoundJob, folder: Path, log: Logger) -> list[str]:
    if not (files := _fetch(session, found, folder, log)):
        raise _no_lines_error(session, found.name)
    return files


def rank_lines(session: Session, found: FoundJob, rank: int, tail: int | None, log: Logger) -> list[str]:
    """Return a rank's lines from its pod and the log store, over all restarts."""
    name = file_of_rank(found, rank)
    if found.jobset and not (found.scheme and tail is None):
        try:
            lines = session.call(lookup.rank_log, JobRef.of(found.jobset), rank, tail)
            if not found.scheme or len(lines) == tail:
                return lines
        except NotFound:
            if not found.scheme:
                raise
    with tempfile.TemporaryDirectory() as folder:
        files = _fetch(session, found, Path(folder), log, lambda file: file == name)
        files = files or _fetch(session, found, Path(folder), log)
        # The ranks of a deleted manifest's pods are unknown, unless it had only one pod.
        if name not in files and not any(file.startswith("rank-") for file in files):
            if len(files) > 1:
                names = _summarize(files)
                raise NotFound(f"No log of {found.name} is known as rank {rank}. Download all: {names}.")
            if files and rank == 0 and not found.jobset:
                name = files[0]
        if name not in files:
            raise _no_lines_error(session, f"rank {rank} of {found.name}")
        with Path(folder, name).open(encoding="utf-8", newline="\n") as file:
            return [line.removesuffix("\n") for line in deque(file, tail)]


def _no_lines_error(session: Session, subject: str) -> NotFound:
    store = "nor has the log store" if session.settings.log_store else "and the connection has no log_store"
    return NotFound(f"No pod has a line from {subject}, {store}.")


def _store(endpoint: StoreEndpoint | None, client: Client) -> LogStore | None:
    return create_store(endpoint, client) if endpoint else None


def _target(session: Session, destination: str | os.PathLike[str] | None) -> Path | BucketUrl:
    if destination is None:
        if not (bucket := session.settings.layers().bucket):
            raise SpecError("Give a destination for the logs, or give the connection a bucket.")
        return bucket / "logs"
    text = os.fspath(destination) if isinstance(destination, str | os.PathLike) else ""
    if not text.strip():
        raise SpecError(f"destination must be a folder or a bucket's URL, not {destination!r}.")
    try:
        return BucketUrl.parse(text) if "://" in text else Path(text).expanduser().absolute()
    except (ValueError, RuntimeError) as error:
        raise SpecError(f"destination {error}.") from None


def _fetch(
    session: Session, found: FoundJob, folder: Path, log: Logger, wanted: FileFilter = bool
) -> list[str]:
    endpoint = session.settings.log_store
    with _writing_to(folder):
        files, notes = session.call(
            lambda client: download(client, _store(endpoint, client), found, folder, wanted)
        )
    if files:
        for note in notes:
            log.warning("%s", note)
    return files


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write the logs to {folder}: {error.strerror or error}.") from None


def _summarize(files: list[str]) -> str:
    more = f" and {len(files) - 5} more" if len(files) > 5 else ""
    return ", ".join(files[:5]) + more
