"""This module packs a local file or folder into a tar that depends only on names, modes and content.

The same files always give the same bytes. The tar is split into parts that are named by their digest, so a
part that is already in the bucket need not be uploaded again.
"""

import hashlib
import os
import stat
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from airflow_provider_konduktor._core.manifests.inputs import Archive
from airflow_provider_konduktor._core.storage.folders import Folder
from airflow_provider_konduktor.exceptions import StorageError

PART_BYTES = 16 << 20
# A file this large gets parts of its own, so that a change to another file does not upload it again.
OWN_PARTS_BYTES = 4 << 20
READ_BYTES = 1 << 20
CODE = (".py", ".sh", ".yaml", ".yml", ".toml")
# Every entry has this fixed time. The pod sets each file's time when it unpacks the tar.
FIXED_MTIME = 946_684_800


class LocalSource:
    """The files under one local path, which must already have its links resolved.

    Attributes:
        folder: The Folder, or None if the path is a single file.
        file_mode: The permissions of a single file, or None for a folder.
        names: The name in the tar of each path. Paths under those in `without` are left out.
        sizes: The size of each regular file.
    """

    def __init__(self, path: Path, with_gitignore: bool = True, without: Iterable[str] = ()) -> None:
        info = path.stat()
        self.folder = Folder(path, with_gitignore) if stat.S_ISDIR(info.st_mode) else None
        if not (self.folder or stat.S_ISREG(info.st_mode)):
            raise OSError(0, "Neither a file nor a folder", str(path))
        self.file_mode = None if self.folder else info.st_mode & 0o777
        paths = list(self.folder.walk()) if self.folder else [path]
        for name in without:
            paths = [each for each in paths if not each.is_relative_to(path / name)]
        self.names = {each: str(each.relative_to(path if self.folder else path.parent)) for each in paths}
        stats = {each: each.lstat() for each in paths}
        self.sizes = {each: info.st_size for each, info in stats.items() if stat.S_ISREG(info.st_mode)}
        self.size = sum(self.sizes.values())

    def has_in_code(self, text: str) -> bool:
        """Return whether a script or a configuration file contains the text."""
        code = (path for path, size in self.sizes.items() if path.suffix in CODE and size <= READ_BYTES)
        return any(text.encode() in path.read_bytes() for path in code)

    def shell_scripts(self) -> Iterator[str]:
        scripts = (path for path, size in self.sizes.items() if path.suffix == ".sh" and size <= READ_BYTES)
        return (path.read_text("utf-8", "replace") for path in scripts)

    def packed(self, limit: int) -> Archive | None:
        """Return the gzipped tar, or None if it is larger than `limit` bytes.

        Reading stops at the limit, however large the source is.
        """
        digest = hashlib.sha256()
        compressor = zlib.compressobj(wbits=31)
        data = bytearray()
        for piece in filter(None, self._pieces()):
            digest.update(piece)
            data += compressor.compress(piece)
            if len(data) > limit:
                return None
        data += compressor.flush()
        return Archive(digest.hexdigest(), self.file_mode, bytes(data)) if len(data) <= limit else None

    def parts(self) -> Iterator[bytes]:
        """Yield the uncompressed tar in parts of about PART_BYTES or less."""
        pieces: list[bytes] = []
        size = 0
        for piece in self._pieces():
            if piece:
                pieces.append(piece)
                size += len(piece)
            if size >= PART_BYTES or (piece is None and size):
                part, pieces, size = b"".join(pieces), [], 0
                yield part

    def _pieces(self) -> Iterator[bytes | None]:
        """Yield the tar's bytes in pieces, and None wherever a part must end."""
        for path, name in self.names.items():
            entry = _entry(path, name)
            boundary = [None] if entry.size >= OWN_PARTS_BYTES else []
            yield from boundary
            yield entry.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
            if entry.isfile():
                yield from _content(path, entry.size)
                yield bytes(-entry.size % tarfile.BLOCKSIZE)
            yield from boundary
        yield bytes(2 * tarfile.BLOCKSIZE)
        yield None


def _entry(path: Path, name: str) -> tarfile.TarInfo:
    info = path.lstat()
    entry = tarfile.TarInfo(name)
    entry.mode = info.st_mode & 0o777
    entry.mtime = FIXED_MTIME
    if stat.S_ISLNK(info.st_mode):
        entry.type = tarfile.SYMTYPE
        entry.linkname = os.readlink(path)  # noqa: PTH115
    elif stat.S_ISDIR(info.st_mode):
        # A user who is not root could not unpack into a read-only folder.
        entry.mode |= 0o700
        entry.type = tarfile.DIRTYPE
    else:
        entry.size = info.st_size
    return entry


def _content(path: Path, size: int) -> Iterator[bytes]:
    """Yield a file's content, or raise StorageError if its size is not the expected one."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW)) as file:
        while size and (data := file.read(min(size, READ_BYTES))):
            size -= len(data)
            yield data
        if size or file.read(1):
            raise StorageError(f"{path} changed while it was being read. Launch once nothing is writing it.")
