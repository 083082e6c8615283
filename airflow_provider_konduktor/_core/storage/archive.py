"""A local file or folder as a tar that depends on nothing but names, modes and content."""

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
# A file of this size has parts of its own, so that no change to another makes it travel again.
OWN_PARTS_BYTES = 4 << 20
READ_BYTES = 1 << 20
# The pod dates each file as it unpacks it.
ANY_TIME = 946_684_800


class Source:
    """What one local path holds. `path` has no link in it. The paths `without`, in it, are left out."""

    def __init__(self, path: Path, with_gitignore: bool = True, without: Iterable[str] = ()) -> None:
        about = path.stat()
        self.folder = Folder(path, with_gitignore) if stat.S_ISDIR(about.st_mode) else None
        if not (self.folder or stat.S_ISREG(about.st_mode)):
            raise OSError(0, "Neither a file nor a folder", str(path))
        self.file_mode = None if self.folder else about.st_mode & 0o777
        paths = list(self.folder.walk()) if self.folder else [path]
        for name in without:
            paths = [each for each in paths if not each.is_relative_to(path / name)]
        self.names = {each: str(each.relative_to(path if self.folder else path.parent)) for each in paths}
        self.sizes = {each: about.st_size for each in paths if stat.S_ISREG((about := each.lstat()).st_mode)}
        self.size = sum(self.sizes.values())

    def packed(self, limit: int) -> Archive | None:
        """Compressed, unless that takes more than `limit`. It stops there, however large the source is."""
        digest, compressor, data = hashlib.sha256(), zlib.compressobj(wbits=31), bytearray()
        for piece in filter(None, self._pieces()):
            digest.update(piece)
            data += compressor.compress(piece)
            if len(data) > limit:
                return None
        data += compressor.flush()
        return Archive(digest.hexdigest(), self.file_mode, bytes(data)) if len(data) <= limit else None

    def parts(self) -> Iterator[bytes]:
        """The same tar, cut up."""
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
        """None is a place to cut."""
        for path, name in self.names.items():
            entry = _entry(path, name)
            cut = [None] * (entry.size >= OWN_PARTS_BYTES)
            yield from cut
            yield entry.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
            if entry.isfile():
                yield from _content(path, entry.size)
                yield bytes(-entry.size % tarfile.BLOCKSIZE)
            yield from cut
        yield bytes(2 * tarfile.BLOCKSIZE)
        yield None


def _entry(path: Path, name: str) -> tarfile.TarInfo:
    about, entry = path.lstat(), tarfile.TarInfo(name)
    entry.mode, entry.mtime = about.st_mode & 0o777, ANY_TIME
    if stat.S_ISLNK(about.st_mode):
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)  # noqa: PTH115
    elif stat.S_ISDIR(about.st_mode):
        # A user who is not root could not unpack into a read-only folder.
        entry.type, entry.mode = tarfile.DIRTYPE, entry.mode | 0o700
    else:
        entry.size = about.st_size
    return entry


def _content(path: Path, size: int) -> Iterator[bytes]:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW)) as file:
        while size and (data := file.read(min(size, READ_BYTES))):
            size -= len(data)
            yield data
        if size or file.read(1):
            raise StorageError(f"{path} changed while it was being read. Launch once nothing is writing it.")
