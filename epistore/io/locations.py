"""Where a file's bytes are: on disk, on a server, or in an archive that is itself somewhere."""

import os
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, TypeAlias, cast

from epistore.io.pages import open_paged
from epistore.io.path import RemotePath
from epistore.io.stream import blocks_of, write_scratch


@dataclass(frozen=True, slots=True)
class ZipMember:
    archive: "Location"
    name: str


@dataclass(frozen=True, slots=True)
class TarMember:
    archive: "Location"
    offset: int
    """Where the member's first header lies, once the archive is decompressed."""
    is_compressed: bool


@dataclass(frozen=True, slots=True)
class ScratchCopy:
    """A copy in the ingest's scratch space. A node that cannot see it reads the original."""

    path: str
    original: "Location"


Location: TypeAlias = str | RemotePath | ZipMember | TarMember | ScratchCopy


def nearest(location: Location) -> str | RemotePath | ZipMember | TarMember:
    """Where this process reads it: from a copy that it can see, or else from the original."""
    if isinstance(location, ScratchCopy):
        return location.path if os.path.exists(location.path) else nearest(location.original)
    return location


def can_seek(location: Location) -> bool:
    """Whether any part of it can be read without reading what comes before."""
    match nearest(location):
        case RemotePath(has_ranges=has_ranges):
            return has_ranges
        case TarMember(archive, _, is_compressed):
            return not is_compressed and can_seek(archive)
        case other:
            return isinstance(other, str)


def disk_path(location: Location) -> str | None:
    """The file on disk that it cannot be read without. None if it comes from a server."""
    match location:
        case ScratchCopy(_, outer) | ZipMember(outer) | TarMember(outer):
            return disk_path(outer)
        case _:
            return location if isinstance(location, str) else None


def open_at(location: Location) -> AbstractContextManager[IO[bytes]]:
    match nearest(location):
        case RemotePath() as remote:
            return open_paged(remote)
        case ZipMember(archive, name):
            return zip_at(archive).open(name)
        case TarMember() as member:
            return _tar_member(member)
        case path:
            return open(path, "rb")


def zip_at(location: Location) -> zipfile.ZipFile:
    """The archive, kept open: parsing its directory for each member would be quadratic."""
    return _zip(nearest(location), _identity(location))[0]


def _identity(location: Location) -> object:
    """A cache key for an open archive, which changes when the file does and after a fork."""
    status = os.stat(location) if isinstance(location, str) else None
    return os.getpid(), status and (status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4)
def _zip(location: Location, _identity: object) -> tuple[zipfile.ZipFile, ExitStack]:
    with ExitStack() as stack:
        stream = location if isinstance(location, str) else stack.enter_context(open_at(location))
        return zipfile.ZipFile(stream), stack.pop_all()


@contextmanager
def _tar_member(member: TarMember) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        if member.is_compressed:
            tar = _decompressed(member.archive, _identity(member.archive))
        else:
            stream = stack.enter_context(open_at(member.archive))
            tar = stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))
        tar.fileobj.seek(member.offset)
        with cast(IO[bytes], tar.extractfile(tarfile.TarInfo.fromtarfile(tar))) as content:
            yield content


@lru_cache(maxsize=1)
def _decompressed(archive: Location, _identity: object) -> tarfile.TarFile:
    """A decompressed, nameless copy of a tar, for a node that cannot see the unpacked members.

    Going through the compressed stream again for each member would be quadratic.
    """
    plain = tempfile.TemporaryFile()  # noqa: SIM115
    with open_at(archive) as stream, tarfile.open(fileobj=stream, mode="r:*") as tar:
        tar.fileobj.seek(0)
        write_scratch("an archive", blocks_of(cast(IO[bytes], tar.fileobj)), plain)
    plain.seek(0)
    return tarfile.open(fileobj=plain, mode="r:")
