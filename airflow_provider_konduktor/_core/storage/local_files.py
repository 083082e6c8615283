"""Send a task's local files on their way: in a Secret if they are small, and else through the bucket."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from airflow_provider_konduktor._core.manifests.buckets import uploads_place
from airflow_provider_konduktor._core.manifests.inputs import PLACEHOLDER, Archive, ResolvedInputs
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.spec.files import Mount, Repository
from airflow_provider_konduktor._core.spec.load import LoadedTask
from airflow_provider_konduktor._core.storage import copying, git
from airflow_provider_konduktor._core.storage.archive import OWN_PARTS_BYTES, Source
from airflow_provider_konduktor._core.storage.folders import OWN_IGNORE_FILES
from airflow_provider_konduktor._core.storage.store import Log, Store, Transfers, size_text

# A Secret holds 1 MiB.
MAX_PACKED_BYTES = 1_000_000
# That Secret also lists the parts in the bucket, each on a line of this length.
LINE_BYTES = 65
# A lifecycle rule counts days from when a part was written, so a part that is used again is written anew.
RENEW_AFTER = timedelta(hours=1)


@dataclass(frozen=True)
class UploadContext:
    """What it takes to reach buckets and repositories. What `check` raises ends the work."""

    store: Callable[[str], Store]
    log: Log
    check: Callable[[], object] = lambda: None
    login: git.GitLogin = field(default_factory=git.GitLogin)


def allowed_path(given: str, folder: Path, allowed: Sequence[Path] | None) -> Path:
    """With no link in it. Raises ValueError unless it lies under one of `allowed`, or that is None."""
    path = Path(os.path.realpath(folder / os.path.expanduser(given)))  # noqa: PTH111
    if allowed is not None and not any(path.is_relative_to(each.resolve()) for each in allowed):
        raise ValueError(
            f"is {path}, which is outside the DAG bundle and its git repository. "
            "Move it there, or add it to Airflow's setting [konduktor] allowed_paths."
        )
    return path


class LocalFiles:
    """The local sources of a task. To make one checks them, and sends nothing."""

    def __init__(self, loaded: LoadedTask, allowed: Sequence[Path] | None) -> None:
        self.notes: list[str] = []
        self._loaded = loaded
        self._sources: dict[Mount, Source] = {}
        self._repository: Repository | None = None
        for mount in loaded.mounts:
            with self._reading(mount):
                if isinstance(mount.source, str) and PLACEHOLDER in mount.source and allowed is None:
                    self.notes.append(f"Shown without {_name(mount)}, whose source only a run knows.")
                elif isinstance(mount.source, str):
                    self._add(mount, allowed_path(mount.source, loaded.folder, allowed))
                elif isinstance(repository := mount.source, Repository):
                    if path := git.local_path(repository):
                        repository = replace(repository, url=str(allowed_path(path, loaded.folder, allowed)))
                    self._repository = repository
        self._packed = self._pack()

    def preview(self) -> ResolvedInputs:
        """With no network, so a clone and whatever would go to the bucket are left empty."""
        large = {mount: Archive("", source.file_mode) for mount, source in self._copied().items()}
        cloned = {self._loaded.mounts[0]: Archive("")} if self._repository else {}
        return ResolvedInputs(cloned | large | self._packed)

    def limit_to_repair(self, commit: str | None) -> None:
        """A job that runs has its commit already, and may have written to its mounts."""
        self._sources = self._copied()
        if self._repository and commit:
            self._repository = replace(self._repository, ref=commit)

    def send(self, carrier: UploadContext) -> ResolvedInputs:
        inputs, transfers = ResolvedInputs(), Transfers(carrier.log, carrier.check)
        with ExitStack() as stack:
            if self._repository:
                folder, workdir = (
                    Path(stack.enter_context(tempfile.TemporaryDirectory())),
                    self._loaded.mounts[0],
                )
                inputs.commit = git.clone(self._repository, folder, carrier.login, carrier.check)
                carrier.log.info("The workdir is the commit %s of %s.", inputs.commit, self._repository)
                self._add(workdir, folder.resolve(), with_gitignore=False)
                self._packed = self._pack()
            inputs.archives |= self._packed
            for mount, source in self._sources.items():
                with self._reading(mount):
                    if mount.live:
                        _fill_bucket(source, mount.live, carrier, transfers)
                    elif mount not in self._packed and (place := uploads_place(self._loaded)):
                        inputs.archives[mount] = _upload(source, _name(mount), place, carrier, transfers)
        return inputs

    def _add(self, mount: Mount, path: Path, with_gitignore: bool = True) -> None:
        self._sources[mount] = source = Source(path, with_gitignore, self._loaded.covered(mount))
        if (folder := source.folder) is None:
            if mount.key == ("workdir",) or (mount.live and len(self._entry(mount)) == 1):
                raise NotADirectoryError(0, "Not a directory", str(path))
            return
        beside = (self._loaded.folder / name for name in OWN_IGNORE_FILES)
        unread = (each for each in (*beside, *source.names) if each.name in OWN_IGNORE_FILES)
        if not folder.own_files and (file := next((each for each in unread if each.is_file()), None)):
            self.notes.append(f"{file} is not read for {_name(mount)}, which has no such file at its top.")
        if ignored := sorted(str(each.relative_to(path)) for each in folder.ignored):
            some = ", ".join(ignored[:5]) + (f" and {len(ignored) - 5:,} more" if ignored[5:] else "")
            self.notes.append(f"Left out of {_name(mount)}, by {' and '.join(folder.ignore_files)}: {some}.")

    def _entry(self, mount: Mount) -> list[Mount]:
        return [each for each in self._loaded.mounts if each.key == mount.key]

    def _copied(self) -> dict[Mount, Source]:
        return {mount: source for mount, source in self._sources.items() if not mount.live}

    def _pack(self) -> dict[Mount, Archive]:
        """Those that fit in the Secret, from the smallest up."""
        packed, sources = {}, self._copied()
        # Room for the most parts that the others could have: one for each large file, and one after it.
        parts = sum(
            2 * each.size // OWN_PARTS_BYTES + len(each.names) // 1000 + 1 for each in sources.values()
        )
        left = MAX_PACKED_BYTES - max(parts * LINE_BYTES - 40_000, 0)
        for mount, source in sorted(sources.items(), key=lambda each: each[1].size):
            with self._reading(mount):
                if archive := source.packed(left):
                    packed[mount], left = archive, left - len(archive.packed or b"")
                elif not self._loaded.layers.bucket:
                    raise ValueError(_too_large(sources))
        return packed

    @contextmanager
    def _reading(self, mount: Mount) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._loaded.error(
                mount.key, f"cannot be read: {error.filename}: {error.strerror}."
            ) from None
        except ValueError as error:
            raise self._loaded.error(mount.key, str(error)) from None


def _name(mount: Mount) -> str:
    return "the workdir" if mount.key == ("workdir",) else mount.target


def _too_large(sources: dict[Mount, Source]) -> str:
    files = [(size, each.names[path]) for each in sources.values() for path, size in each.sizes.items()]
    largest = ", ".join(f"{name} ({size:,} bytes)" for size, name in sorted(files, reverse=True)[:5])
    return (
        f"does not fit: the local files hold {sum(size for size, _ in files):,} bytes, and with no bucket "
        f"the limit is {MAX_PACKED_BYTES:,} once compressed. Give the connection a bucket, or list files in "
        f".gitignore or in .konduktorignore, which takes its place. The largest: {largest}."
    )


def _upload(
    source: Source, name: str, where: BucketUrl, carrier: UploadContext, transfers: Transfers
) -> Archive:
    """Each part is named for its content, so one that is there already is not sent."""
    store, whole, parts, sent = carrier.store(where.scheme), hashlib.sha256(), dict[int, str](), list[int]()

    def step(index: int, data: list[bytes]) -> int:
        part = data.pop()  # The pool holds on to a step's arguments for longer than it runs.
        parts[index] = hashlib.sha256(part).hexdigest()
        if (written_at := store.written_at(url := where / parts[index])) is None:
            store.put(url, part)
            sent.append(len(part))
        elif datetime.now(UTC) - written_at > RENEW_AFTER:
            store.renew(url)
        return len(part)

    def steps() -> Iterator[Callable[[], int]]:
        for index, part in enumerate(source.parts()):
            whole.update(part)
            yield partial(step, index, [part])

    carrier.log.info("Sending %s (%s) through %s.", name, size_text(source.size), where)
    transfers.run(f"Sending {name}", source.size, steps())
    if sent:
        carrier.log.info("Uploaded %s, in %d of its %d parts.", size_text(sum(sent)), len(sent), len(parts))
    else:
        carrier.log.info("Uploaded nothing: the bucket has it already.")
    return Archive(whole.hexdigest(), source.file_mode, parts=tuple(parts[index] for index in sorted(parts)))


def _fill_bucket(source: Source, url: BucketUrl, carrier: UploadContext, transfers: Transfers) -> None:
    """For a local source with mode: MOUNT."""
    files = dict.fromkeys(source.names, url)
    if folder := source.folder:
        files = {
            path: url / name for path, name in source.names.items() if copying.is_file_in(path, folder.root)
        }
    size = copying.upload(carrier.store(url.scheme), files, url, transfers)
    carrier.log.info("Uploaded %s to %s, which the pods mount.", size_text(size), url)
