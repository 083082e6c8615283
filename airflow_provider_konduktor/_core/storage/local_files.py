"""This module gets a task's local files to its pods: in a Secret if they fit, and else through the bucket."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.buckets import uploads_prefix
from airflow_provider_konduktor._core.manifests.inputs import PLACEHOLDER, Archive, ResolvedInputs
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.spec.files import Mount, Repository
from airflow_provider_konduktor._core.spec.loaded import LoadedTask
from airflow_provider_konduktor._core.spec.problems import Findings
from airflow_provider_konduktor._core.spec.scripts_use import runs_ssh_launcher
from airflow_provider_konduktor._core.spec.volumes import CHECKPOINT_VARIABLE
from airflow_provider_konduktor._core.storage import copying, git
from airflow_provider_konduktor._core.storage.archive import OWN_PARTS_BYTES, LocalSource
from airflow_provider_konduktor._core.storage.folders import OWN_IGNORE_FILES
from airflow_provider_konduktor._core.storage.store import Store, Transfers, format_size

# A Secret holds 1 MiB.
MAX_PACKED_BYTES = 1_000_000
# That Secret also lists the parts in the bucket, each on a line of this length.
LINE_BYTES = 65
# A lifecycle rule deletes a part some days after it was written, so a part that is reused is rewritten.
RENEW_AFTER = timedelta(hours=1)


@dataclass(frozen=True)
class UploadContext:
    """The clients and credentials that are needed to reach buckets and repositories.

    `check` is called regularly during a transfer, and stops it by raising.
    """

    store: Callable[[str], Store]
    log: Logger
    check: Callable[[], object] = lambda: None
    login: git.GitLogin = field(default_factory=git.GitLogin)


def allowed_path(given: str, folder: Path, allowed: Sequence[Path] | None) -> Path:
    """Return a path with its links resolved, or raise ValueError if it is not under `allowed`.

    If `allowed` is None, every path is allowed.
    """
    path = Path(os.path.realpath(folder / os.path.expanduser(given)))  # noqa: PTH111
    if allowed is not None and not any(path.is_relative_to(each.resolve()) for each in allowed):
        raise ValueError(
            f"is {path}, which is outside the DAG bundle and its git repository. "
            "Move it there, or add it to Airflow's setting [konduktor] allowed_paths."
        )
    return path


class LocalFiles:
    """The local sources of a task, which the constructor checks and packs without uploading them."""

    def __init__(self, loaded: LoadedTask, allowed: Sequence[Path] | None) -> None:
        self.notes: list[str] = []
        self._loaded = loaded
        self._sources: dict[Mount, LocalSource] = {}
        self._repository: Repository | None = None
        self._names_checkpoint_folder = self._names_ssh_launcher = False
        findings = Findings()
        for mount in loaded.mounts:
            with findings.collecting(), self._reading(mount):
                if isinstance(mount.source, str) and PLACEHOLDER in mount.source and allowed is None:
                    self.notes.append(f"Shown without {_name(mount)}, whose source depends on the run.")
                elif isinstance(mount.source, str):
                    self._add(mount, allowed_path(mount.source, loaded.folder, allowed))
                elif isinstance(repository := mount.source, Repository):
                    if path := git.local_path(repository):
                        repository = replace(repository, url=str(allowed_path(path, loaded.folder, allowed)))
                    self._repository = repository
        findings.raise_problems()
        self._packed = self._pack()

    def preview(self) -> ResolvedInputs:
        """Return the inputs without using the network, with empty archives for clones and uploads."""
        large = {mount: Archive("", source.file_mode) for mount, source in self._copied().items()}
        cloned = {self._loaded.mounts[0]: Archive("")} if self._repository else {}
        return ResolvedInputs(
            cloned | large | self._packed,
            names_checkpoint_folder=self._names_checkpoint_folder,
            names_ssh_launcher=self._names_ssh_launcher,
        )

    def prepare_resend(self, commit: str | None) -> None:
        """Prepare to send the files again for a job that is already running.

        That job must keep its commit. It may have written to its mounted buckets, so they are not refilled.
        """
        self._sources = self._copied()
        if self._repository and commit:
            self._repository = replace(self._repository, ref=commit)

    def send(self, context: UploadContext) -> ResolvedInputs:
        """Clone the git workdir, upload whatever does not fit in the Secret, and return the pods' inputs."""
        inputs = ResolvedInputs()
        transfers = Transfers(context.log, context.check)
        with ExitStack() as stack:
            if self._repository:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                inputs.commit = git.clone(self._repository, folder, context.login, context.check)
                context.log.info("The workdir is the commit %s of %s.", inputs.commit, self._repository)
                self._add(self._loaded.mounts[0], folder.resolve(), with_gitignore=False)
                self._packed = self._pack()
            inputs.archives |= self._packed
            inputs.names_checkpoint_folder = self._names_checkpoint_folder
            inputs.names_ssh_launcher = self._names_ssh_launcher
            for mount, source in self._sources.items():
                with self._reading(mount):
                    if mount.mounted:
                        _fill_bucket(source, mount.mounted, context, transfers)
                    elif mount not in self._packed and (prefix := uploads_prefix(self._loaded)):
                        inputs.archives[mount] = _upload(source, _name(mount), prefix, context, transfers)
        return inputs

    def _add(self, mount: Mount, path: Path, with_gitignore: bool = True) -> None:
        """List the files of a source, and add notes on what its ignore files leave out."""
        self._sources[mount] = source = LocalSource(path, with_gitignore, self._loaded.nested_mounts(mount))
        if mount.key == ("workdir",) and self._loaded.layers.bucket:
            self._names_checkpoint_folder = source.has_in_code(CHECKPOINT_VARIABLE)
        if mount.key == ("workdir",) and self._loaded.task.gang_size > 1:
            self._names_ssh_launcher = any(map(runs_ssh_launcher, source.shell_scripts()))
        if (folder := source.folder) is None:
            # A mounted entry may be a file only as one item in a list of sources.
            is_alone = sum(other.key == mount.key for other in self._loaded.mounts) == 1
            if mount.key == ("workdir",) or (mount.mounted and is_alone):
                raise NotADirectoryError(0, "Not a directory", str(path))
            return
        beside = (self._loaded.folder / name for name in OWN_IGNORE_FILES)
        unread = (each for each in (*beside, *source.names) if each.name in OWN_IGNORE_FILES)
        if not folder.own_files and (file := next(filter(Path.is_file, unread), None)):
            self.notes.append(f"{file} is not read for {_name(mount)}, which has no such file at its top.")
        if ignored := sorted(str(each.relative_to(path)) for each in folder.ignored):
            sample = ", ".join(ignored[:5]) + (f" and {len(ignored) - 5:,} more" if ignored[5:] else "")
            ignore_files = " and ".join(folder.ignore_files)
            self.notes.append(f"Left out of {_name(mount)}, by {ignore_files}: {sample}.")

    def _copied(self) -> dict[Mount, LocalSource]:
        return {mount: source for mount, source in self._sources.items() if not mount.mounted}

    def _pack(self) -> dict[Mount, Archive]:
        """Return the archives that fit in the Secret together, taking the smallest sources first."""
        packed = {}
        sources = self._copied()
        # Reserve room to list the most parts that uploads could have: one for each large file, and one after
        # it.
        parts = sum(
            2 * each.size // OWN_PARTS_BYTES + len(each.names) // 1000 + 1 for each in sources.values()
        )
        left = MAX_PACKED_BYTES - max(parts * LINE_BYTES - 40_000, 0)
        for mount, source in sorted(sources.items(), key=lambda each: each[1].size):
            with self._reading(mount):
                if archive := source.packed(left):
                    packed[mount] = archive
                    left -= len(archive.packed or b"")
                elif not self._loaded.layers.bucket:
                    raise ValueError(_too_large_message(sources))
        return packed

    @contextmanager
    def _reading(self, mount: Mount) -> Iterator[None]:
        """Turn an error in reading a source into a SpecError that names its line in the task file."""
        try:
            yield
        except OSError as error:
            cause = f"cannot be read: {error.filename}: {error.strerror}."
            raise self._loaded.error(mount.key, cause) from None
        except ValueError as error:
            raise self._loaded.error(mount.key, str(error)) from None


def _name(mount: Mount) -> str:
    return "the workdir" if mount.key == ("workdir",) else mount.target


def _too_large_message(sources: dict[Mount, LocalSource]) -> str:
    files = [(size, each.names[path]) for each in sources.values() for path, size in each.sizes.items()]
    largest = ", ".join(f"{name} ({size:,} bytes)" for size, name in sorted(files, reverse=True)[:5])
    return (
        f"does not fit: the local files hold {sum(size for size, _ in files):,} bytes, and with no bucket "
        f"the limit is {MAX_PACKED_BYTES:,} once compressed. Give the connection a bucket, or list files in "
        f".gitignore or in .konduktorignore, which takes its place. The largest: {largest}."
    )


def _upload(
    source: LocalSource, name: str, base: BucketUrl, context: UploadContext, transfers: Transfers
) -> Archive:
    """Upload a source's parts, each named by its digest, and skip those that the bucket already has."""
    store = context.store(base.scheme)
    digest = hashlib.sha256()
    parts: dict[int, str] = {}
    sent: list[int] = []

    def step(index: int, data: list[bytes]) -> int:
        # The pool keeps a step's arguments after the step ends, so take the part out to free its memory.
        part = data.pop()
        parts[index] = hashlib.sha256(part).hexdigest()
        url = base / parts[index]
        if (written_at := store.written_at(url)) is None:
            store.put(url, part)
            sent.append(len(part))
        elif datetime.now(UTC) - written_at > RENEW_AFTER:
            store.renew(url)
        return len(part)

    def steps() -> Iterator[Callable[[], int]]:
        for index, part in enumerate(source.parts()):
            digest.update(part)
            yield partial(step, index, [part])

    context.log.info("Sending %s (%s) through %s.", name, format_size(source.size), base)
    transfers.run(f"Sending {name}", source.size, steps())
    if sent:
        context.log.info("Uploaded %s, in %d of its %d parts.", format_size(sum(sent)), len(sent), len(parts))
    else:
        context.log.info("Uploaded nothing: the bucket has it already.")
    return Archive(digest.hexdigest(), source.file_mode, parts=tuple(parts[index] for index in sorted(parts)))


def _fill_bucket(source: LocalSource, url: BucketUrl, context: UploadContext, transfers: Transfers) -> None:
    """Upload a local source with `mode: MOUNT` to the bucket that the pods mount."""
    files = dict.fromkeys(source.names, url)
    if folder := source.folder:
        inside = [path for path in source.names if copying.is_file_in(path, folder.root)]
        files = {path: url / source.names[path] for path in inside}
    size = copying.upload(context.store(url.scheme), files, url, transfers)
    context.log.info("Uploaded %s to %s, which the pods mount.", format_size(size), url)
