"""Pack a workdir small enough to travel in a Secret."""

import io
import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from airflow_provider_konduktor.spec.load import LoadedTask

# A Secret holds 1 MiB.
MAX_PACKED_BYTES = 1_000_000
LEFT_BEHIND = (".git", "__pycache__")


class _TooLarge(Exception):
    pass


class _BoundedBuffer(io.RawIOBase):
    """Stops the packing at the limit, however large the folder is."""

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if len(self.data) <= MAX_PACKED_BYTES:
            self.data += data
            if len(self.data) > MAX_PACKED_BYTES:
                raise _TooLarge
        return len(data)


def pack_workdir(loaded: LoadedTask, allowed: Sequence[Path] | None) -> bytes | None:
    """The task's workdir as a .tar.gz. It must lie under one of `allowed`, unless that is None."""
    if loaded.task.workdir is None:
        return None
    root = Path(os.path.realpath(loaded.folder / os.path.expanduser(loaded.task.workdir)))  # noqa: PTH111
    if allowed is not None and not any(root.is_relative_to(folder.resolve()) for folder in allowed):
        raise loaded.error(
            "workdir",
            f"is {root}, which is outside the DAG bundle and its git repository. "
            "Move it there, or add it to Airflow's setting [konduktor] allowed_paths.",
        )
    try:
        return _pack(root)
    except OSError as error:
        raise loaded.error("workdir", f"cannot be read: {error.filename}: {error.strerror}.") from None
    except _TooLarge:
        sizes = sorted(((path.lstat().st_size, path) for path in _walk(root) if path.is_file()), reverse=True)
        largest = ", ".join(f"{path.relative_to(root)} ({size:,} bytes)" for size, path in sizes[:5])
        raise loaded.error(
            "workdir",
            f"holds {sum(size for size, _ in sizes):,} bytes, and the limit is {MAX_PACKED_BYTES:,} once "
            f"compressed. Put large files in the image, or fetch them in setup. The largest: {largest}.",
        ) from None


def _pack(root: Path) -> bytes:
    buffer = _BoundedBuffer()
    with tarfile.open(fileobj=buffer, mode="w|gz", format=tarfile.GNU_FORMAT) as archive:
        for path in _walk(root):
            archive.add(path, str(path.relative_to(root)), recursive=False, filter=_for_any_user)
    return bytes(buffer.data)


def _walk(folder: Path) -> Iterator[Path]:
    """Files, folders and links. A link travels as a link, so nothing outside the folder is read."""
    for path in sorted(folder.iterdir()):
        if path.name in LEFT_BEHIND:
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir():
            yield path
            yield from _walk(path)


def _for_any_user(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    # A user who is not root could not unpack into a read-only folder.
    entry.mode = entry.mode & 0o777 | (0o700 if entry.isdir() else 0)
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry
