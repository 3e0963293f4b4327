"""One file of a source, on disk, on a server or inside an archive."""

import lzma
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO

from epistore.core.errors import SourceError
from epistore.io.locations import Location, ScratchCopy, can_seek, disk_path, nearest, open_at
from epistore.io.stream import blocks_of, write_scratch
from epistore.io.url import UrlPath, is_url

_LFS_POINTER = b"version https://git-lfs"
# NotImplementedError is zipfile's word for a compression method that it lacks.
_READ_ERRORS = (
    OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError,
    NotImplementedError,
)  # fmt: skip


@dataclass(frozen=True, slots=True, weakref_slot=True)
class File:
    """Formats reach bytes only through this class, so each also reads archives and servers.

    Paths are kept as strings, which are a fraction of the size: a source may have a file per frame.
    """

    address: str
    """Where the user would say it is. A member of an archive lies below the archive's path."""
    size: int
    stamp: int
    """Changes when the content does: a modification time, a checksum or a server's version."""
    location: Location = field(compare=False, repr=False)

    @classmethod
    def on_disk(cls, path: str | os.PathLike[str]) -> "File":
        status, location = os.stat(path), os.fspath(path)
        return cls(location, status.st_size, status.st_mtime_ns, location)

    def __str__(self) -> str:
        return self.address

    @property
    def path(self) -> PurePosixPath:
        return (UrlPath if is_url(self.address) else PurePosixPath)(self.address)

    @property
    def name(self) -> str:
        """The last part of the path, in lower case, for recognising it."""
        return os.path.basename(self.address).lower()

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.address)[1].lower()

    @property
    def is_on_disk(self) -> bool:
        return isinstance(nearest(self.location), str)

    @property
    def disk_path(self) -> str | None:
        """What another node must see to read it: itself or its archive. None from a server."""
        return disk_path(self.location)

    @property
    def can_seek(self) -> bool:
        """Whether a part can be read alone: not in a zip, nor from a server without ranges."""
        return can_seek(self.location)

    @property
    def is_lfs_pointer(self) -> bool:
        return self.size < 1024 and self.head(len(_LFS_POINTER)) == _LFS_POINTER

    def head(self, size: int) -> bytes:
        """The first bytes, for detection: empty if it is damaged, an error if it is unreachable."""
        try:
            with open_at(self.location) as stream:
                return stream.read(size)
        except _READ_ERRORS:
            return b""

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """A stream. Seeking in it is slow inside an archive: use `seekable` for random access."""
        self.refuse_lfs_pointer()
        try:
            with open_at(self.location) as stream:
                yield stream
        except _READ_ERRORS as error:
            raise SourceError(f"{self}: cannot be read ({error}). Fetch it again.") from error

    @contextmanager
    def seekable(self) -> Iterator[Path | IO[bytes]]:
        """For a library that reads here and there: a path, or a stream that fetches only that."""
        with self.open() if self.can_seek and not self.is_on_disk else self.local() as content:
            yield content

    @contextmanager
    def local(self) -> Iterator[Path]:
        """A real path with this content: the file itself, or a scratch copy for the block."""
        if isinstance(path := nearest(self.location), str):
            self.refuse_lfs_pointer()
            yield Path(path)
            return
        with (
            tempfile.TemporaryDirectory(prefix="epistore-") as folder,
            self.copied(Path(folder)).local() as copy,
        ):
            yield copy

    def copied(self, scratch: Path) -> "File":
        """The same file, read from a copy for as long as that lasts."""
        handle, path = tempfile.mkstemp(self.suffix[:16], dir=scratch)
        with open(handle, "wb") as copy, self.open() as stream:
            write_scratch(self, blocks_of(stream), copy)
        return replace(self, location=ScratchCopy(path, self.location))

    def refuse_lfs_pointer(self) -> None:
        if self.is_lfs_pointer:
            raise SourceError(
                f"{self}: this is a Git LFS pointer, not the data. Fetch it with `git lfs pull`."
            )
