"""The files inside zip and tar archives."""

import posixpath
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.limits import check_expansion
from epistore.io.locations import Location, ScratchCopy, TarMember, ZipMember, zip_at
from epistore.io.stream import blocks_of, write_scratch

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_MAX_LINK_HOPS = 8


def is_archive(file: File) -> bool:
    return file.name.endswith(_SUFFIXES)


def members(archive: File, scratch: Path) -> list[File]:
    """The files in an archive.

    They are read where they lie in a zip, and in a plain tar on a server. Other tars are unpacked.
    """
    try:
        if archive.suffix == ".zip":
            return list(_zip_members(archive, scratch))
        return list(_tar_members(archive, scratch))
    except (zipfile.BadZipFile, tarfile.TarError, OSError, UnicodeError) as error:
        raise SourceError(
            f"{archive}: the archive is cut off or corrupt ({error}). Fetch it again."
        ) from error


def _zip_members(archive: File, scratch: Path) -> Iterator[File]:
    location = (archive if archive.can_seek else archive.copied(scratch)).location
    archive.refuse_lfs_pointer()
    entries = zip_at(location).infolist()
    check_expansion(archive, archive.size, sum(entry.file_size for entry in entries))
    for entry in entries:
        if entry.flag_bits & 1:
            raise SourceError(f"{archive}: it is encrypted. Unpack it yourself first.")
        path = _member_path(archive, entry.filename.replace("\\", "/"))
        if not entry.is_dir():
            yield File(str(path), entry.file_size, entry.CRC, ZipMember(location, entry.filename))


def _tar_members(archive: File, scratch: Path) -> Iterator[File]:
    # Members are numbered, not named, in scratch space: no name can lead out of it.
    folder = tempfile.mkdtemp(dir=scratch)
    unpacked: dict[str, File] = {}
    links: dict[str, str] = {}
    total = 0
    with archive.open() as stream, tarfile.open(fileobj=stream, mode="r:*") as tar:
        is_compressed = tar.fileobj is not stream
        is_unpacked = is_compressed or archive.is_on_disk or not archive.can_seek
        for number, entry in enumerate(iter(tar.next, None)):
            vars(tar)["members"].clear()  # tarfile would keep a kilobyte for each
            path = _member_path(archive, entry.name)
            address = str(path)
            total += entry.size + tarfile.BLOCKSIZE
            check_expansion(archive, archive.size, total)
            if entry.islnk() or entry.issym():
                start = "" if entry.islnk() else posixpath.dirname(entry.name.lstrip("/"))
                inner = posixpath.normpath(posixpath.join(start, entry.linkname))
                if (target := str(archive.path / inner)) in unpacked:
                    unpacked[address] = replace(unpacked[target], address=address)
                else:  # a symbolic link may come before its target
                    links[address] = target
            elif entry.isfile() and (content := tar.extractfile(entry)) is not None:
                location: Location = TarMember(archive.location, entry.offset, is_compressed)
                if is_unpacked:
                    location = ScratchCopy(f"{folder}/{number}{path.suffix[:16]}", location)
                    with open(location.path, "wb") as copy:
                        write_scratch(archive, blocks_of(content), copy)
                unpacked[address] = File(address, entry.size, archive.stamp, location)
        _check_tar_end(tar)
    yield from unpacked.values()
    yield from _linked_files(links, unpacked)


def _linked_files(links: dict[str, str], files: dict[str, File]) -> Iterator[File]:
    """The links that lead to files. `links` has the address of each one's target."""
    kinds = {_folder_and_suffix(address) for address in files}
    for address, target in links.items():
        for _ in range(_MAX_LINK_HOPS):
            target = links.get(target, target)
        if target in files:
            yield replace(files[target], address=address)
        elif (kind := _folder_and_suffix(address))[1] and kind in kinds:
            # As on disk: beside others of its suffix, it is missing data and not a stray.
            raise SourceError(
                f"{address}: the link leads to no file of the archive. Pack the files themselves, "
                "as `tar --dereference` does."
            )


def _folder_and_suffix(address: str) -> tuple[str, str]:
    return posixpath.dirname(address), posixpath.splitext(address)[1]


def _check_tar_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a cut or corrupt header for the end, and never reaches gzip's checksum."""
    stream = tar.fileobj
    stream.seek(tar.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"no member or end marker at byte {tar.offset}")
    stream.read(2**20)


def _member_path(archive: File, name: str) -> PurePosixPath:
    inner = PurePosixPath(name.lstrip("/"))
    if ".." in inner.parts:
        raise SourceError(
            f"{archive}: the member {name!r} points outside the archive. Pack it again without."
        )
    return archive.path / inner
