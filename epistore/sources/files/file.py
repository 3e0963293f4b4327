"""One file of a source, on disk or inside a zip archive."""

import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO

from epistore.errors import SourceError

_LFS_POINTER = b"version https://git-lfs"
# NotImplementedError is zipfile's word for a compression method that it lacks.
_READ_ERRORS = (
    OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError,
)  # fmt: skip


@dataclass(frozen=True, slots=True, weakref_slot=True)
class File:
    """Formats reach bytes only through this class, so each of them also reads from archives.

    Paths are kept as strings, which are a fraction of the size: a source may have a file per frame.
    """

    address: str
    """Where the user would say it is. A member of an archive lies below the archive's path."""
    size: int
    stamp: int
    """Changes when the content does: a modification time or a checksum."""
    location: str = field(compare=False)
    member: str | None = field(default=None, compare=False)

    @classmethod
    def on_disk(cls, path: str | os.PathLike[str]) -> "File":
        status, location = os.stat(path), os.fspath(path)
        return cls(location, status.st_size, status.st_mtime_ns, location)

    def __str__(self) -> str:
        return re.sub(r"^(https?:/)", r"\1/", self.address)  # a path folds a URL's two slashes

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.address)

    @property
    def name(self) -> str:
        """The last part of the path, in lower case, for recognising it."""
        return os.path.basename(self.address).lower()

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.address)[1].lower()

    @property
    def is_lfs_pointer(self) -> bool:
        return self.size < 1024 and self.head(len(_LFS_POINTER)) == _LFS_POINTER

    def head(self, size: int) -> bytes:
        """The first bytes, for detection: empty, not an error, if the file cannot be read."""
        try:
            with self._open() as stream:
                return stream.read(size)
        except _READ_ERRORS:
            return b""

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """A stream. Seeking in it is slow inside an archive: use `local` for random access."""
        self._refuse_lfs_pointer()
        try:
            with self._open() as stream:
                yield stream
        except _READ_ERRORS as error:
            raise SourceError(f"{self}: cannot be read ({error}). Fetch it again.") from error

    @contextmanager
    def local(self) -> Iterator[Path]:
        """A real path with this content: the file itself, or a scratch copy for the block."""
        if self.member is None:
            self._refuse_lfs_pointer()
            yield Path(self.location)
            return
        with tempfile.NamedTemporaryFile(prefix="epistore-", suffix=self.suffix) as copy:
            with self.open() as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
            yield Path(copy.name)

    def _open(self) -> IO[bytes]:
        if self.member is None:
            return open(self.location, "rb")
        status = os.stat(self.location)
        return _zip(self.location, status.st_mtime_ns, status.st_size, os.getpid()).open(
            self.member
        )

    def _refuse_lfs_pointer(self) -> None:
        if self.is_lfs_pointer:
            raise SourceError(
                f"{self}: this is a Git LFS pointer, not the data. Fetch it with `git lfs pull`."
            )


@lru_cache(maxsize=4)
def _zip(location: str, *_identity: int) -> zipfile.ZipFile:
    """Parsing the directory again for each member would make a large archive quadratic."""
    return zipfile.ZipFile(location)
