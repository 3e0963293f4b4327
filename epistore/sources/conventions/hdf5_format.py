"""What the formats that come as single HDF5 files share: detection, and planning file by file."""

import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from weakref import WeakKeyDictionary

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import (
    HDF5_SUFFIXES,
    Hdf5Group,
    has_hdf5_signature,
    is_hdf5,
    open_hdf5,
)
from epistore.sources.conventions.numbering import without_numbers
from epistore.sources.conventions.units import Unreadable
from epistore.sources.source import Format, Request, Unit

_OUTLINED_GROUPS = ("data", "observations")

Outline = frozenset[str]
"""The names that a file's format is told by: those at its top and in `_OUTLINED_GROUPS`, with "#"
for numbers, as in `data/demo_#`."""

# Every format asks about every file. An entry lasts as long as the listing that holds its key.
_outlines: WeakKeyDictionary[File, Outline | None] = WeakKeyDictionary()


def outline_of(file: File) -> Outline | None:
    """The file's outline, or None if it cannot be opened."""
    if file not in _outlines:
        outline = None
        with suppress(SourceError), open_hdf5(file) as root:
            outline = _outline(root)
        _outlines[file] = outline
    return _outlines[file]


def _is_damaged(file: File) -> bool:
    """Whether a file cannot be opened, though it starts as HDF5 does or is a Git LFS pointer to
    such a file."""
    is_unreadable = file.suffix in HDF5_SUFFIXES and outline_of(file) is None
    return is_unreadable and (has_hdf5_signature(file) or file.is_lfs_pointer)


def hdf5_files(listing: Listing, recognises: Callable[[Outline], bool]) -> list[File]:
    """The files with a recognised outline. If there are any, files that are named like them or are
    damaged come too, so that they are reported."""
    files = [file for file in listing if file.suffix in HDF5_SUFFIXES]
    outlines = zip(files, map(outline_of, files), strict=True)
    patterns = {
        _name_pattern(file) for file, outline in outlines if outline and recognises(outline)
    }
    return [
        file
        for file in files
        if patterns and (_name_pattern(file) in patterns or _is_damaged(file))
    ]


@dataclass(frozen=True)
class Hdf5Format(Format):
    @classmethod
    @abstractmethod
    def recognises(cls, outline: Outline) -> bool: ...

    @abstractmethod
    def plan_file(self, root: Hdf5Group, request: Request) -> list[Unit]: ...

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return hdf5_files(listing, cls.recognises)

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if is_hdf5(file)]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        def plan_file(root: Hdf5Group) -> list[Unit]:
            if not self.recognises(outline_of(root.file) or frozenset()):
                raise SourceError(
                    f"{root.file}: it is not in the {self.name} format. Check --format, "
                    "or go on without the file with --skip-bad."
                )
            return self.plan_file(root, request)

        return [unit for file in files for unit in units_of(file, plan_file, listing, request)]


def units_of(
    file: File, plan: Callable[[Hdf5Group], list[Unit]], listing: Listing, request: Request
) -> list[Unit]:
    """Opens a file and has `plan` divide it into units. With `skip_bad`, a damaged file gives one
    `Unreadable`."""
    # A file that cannot be read in parts is copied once, and not again by each of its units.
    folder = Path(tempfile.mkdtemp(dir=listing.scratch))
    units: list[Unit] = []
    try:
        with open_hdf5(file if file.can_seek else file.copied(folder)) as root:
            units = plan(root)
    except SourceError as error:
        return [Unreadable.of(f"{file}, unreadable", error, request)]
    finally:
        if file.can_seek or len(units) < 2:
            shutil.rmtree(folder)
    return units


def _outline(root: Hdf5Group) -> Outline:
    names = root.names()
    for name in _OUTLINED_GROUPS:
        with suppress(SourceError):
            names += [f"{name}/{inner}" for inner in root.group(name).names()]
    return frozenset(map(without_numbers, names))


def _name_pattern(file: File) -> tuple[PurePosixPath, str]:
    return file.path.parent, without_numbers(file.name)
