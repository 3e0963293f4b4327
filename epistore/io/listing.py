"""From the paths, globs and URLs that a user names to the files they stand for."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from epistore.core.caching import cached_property
from epistore.core.errors import SourceError
from epistore.io.archives import is_archive, members
from epistore.io.file import File
from epistore.io.remote import Servers, local_path
from epistore.io.url import shown

_STORE_SIGN = "parts/zarr.json"
_BULK_OF_A_STORE = re.compile(r"(?:^|/)(?:parts|ingests)/[0-9a-f]{16}(?:-[0-9a-f]{16})?/")


class Listing:
    """Files in the order given, and within a folder in natural order (2 before 10)."""

    def __init__(
        self, files: Iterable[File], scratch: Path, servers: Servers | None = None
    ) -> None:
        self._by_path: dict[str, File] = {}
        for file in files:
            if self._by_path.setdefault(file.address, file) != file:
                raise SourceError(
                    f"{file}: two different files go by this name, as URLs do that differ only "
                    "after the '?'. Save them under names of their own first."
                )
        self.files = list(self._by_path.values())
        self.scratch = scratch
        self._servers = servers or Servers(_may_hold_data)

    @classmethod
    def of(cls, sources: Sequence[str], scratch: Path) -> "Listing":
        """Everything in or below the sources. An archive that is named outright is opened."""
        servers = Servers(_may_hold_data)
        files = (file for source in sources for file in _resolve(source, scratch, servers))
        listing = cls(files, scratch, servers)
        if not listing.files:
            raise SourceError(f"{shown(sources[0])}: it holds no files. Check the path.")
        return listing

    def __iter__(self) -> Iterator[File]:
        return iter(self.files)

    def of_files(self, files: Iterable[File]) -> "Listing":
        """A listing of other files that shares this one's scratch space and servers."""
        return Listing(files, self.scratch, self._servers)

    def find(self, path: PurePosixPath) -> File | None:
        """The file at a path in any letter case, also one beside those that were named."""
        found = self._by_path.get(str(path)) or self._by_folded_path.get(str(path).lower())
        if found is None and path.is_absolute() and os.path.isfile(path):
            return File.on_disk(path)
        return found or self._servers.find(path)

    def below(self, folder: PurePosixPath) -> list[File]:
        """All files below a folder, also where the user named only one of them."""
        if folder.is_absolute() and os.path.isdir(folder):
            return _in_natural_order(_walk(Path(folder)))
        if (files := self._servers.below(folder)) is not None:
            return _without_clutter(folder, files)
        prefix = f"{folder}/"
        return [file for file in self.files if file.address.startswith(prefix)]

    def with_archives_opened(self) -> "Listing":
        opened = (_opened(file, self.scratch) for file in self.files)
        return self.of_files(file for files in opened for file in files)

    @cached_property
    def _by_folded_path(self) -> dict[str, File]:
        return {file.address.lower(): file for file in self.files}


def natural_key(name: str) -> str:
    """Sorts `episode_2` before `episode_10`, by putting each number's length before it."""
    return re.sub(r"0*([0-9]{1,30})", lambda digits: f"0{len(digits[1]):02}{digits[1]}", name)


def _resolve(source: str, scratch: Path, servers: Servers) -> Iterator[File]:
    if (path := local_path(source)) is not None:
        yield from _resolve_on_disk(os.path.expanduser(path), scratch)
        return
    for place, files in sorted(servers.resolve(source), key=lambda m: natural_key(str(m[0]))):
        is_file = files[0].address == str(place)
        yield from _opened(files[0], scratch) if is_file else _without_clutter(place, files)


def _resolve_on_disk(source: str, scratch: Path) -> Iterator[File]:
    names = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    if not names:
        raise SourceError(f"{source}: no such file or folder. Check the path.")
    for name in sorted(names, key=natural_key):
        # Only folders are resolved: a file that is a link (as in a download cache) is
        # recognised by its own name and neighbours, not by those of its target.
        path = Path(name)
        if path.is_dir():
            yield from _in_natural_order(_walk(path.resolve()))
        elif path.is_file():
            yield from _opened(File.on_disk(path.parent.resolve() / path.name), scratch)
        else:
            raise SourceError(f"{name}: not a regular file or folder. Save the data to a file.")


def _opened(file: File, scratch: Path) -> list[File]:
    if not is_archive(file):
        return [file]
    return _without_clutter(file.path, members(file, scratch))


def _without_clutter(folder: PurePosixPath, files: list[File]) -> list[File]:
    """Of all the files below a folder, those that `_walk` would give."""
    start = len(f"{folder}/")
    names = [file.address[start:] for file in files]
    stores = tuple(n.removesuffix(_STORE_SIGN) for n in names if n.endswith(f"/{_STORE_SIGN}"))
    return _in_natural_order(
        file
        for file, name in zip(files, names, strict=True)
        if not (file.name.startswith("._") or name.startswith(stores))
        and not any(map(_is_clutter_folder, name.split("/")[:-1]))
    )


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[File]:
    real = folder.resolve()
    if real in above or (above and _is_store(folder)):
        return
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith("._")]
        for entry in entries:
            if entry.is_dir():
                if not _is_clutter_folder(entry.name):
                    yield from _walk(Path(entry), (*above, real))
            elif entry.is_file():
                yield File.on_disk(entry)
            elif entry.is_symlink() and _has_siblings(Path(entry), entries):
                raise SourceError(
                    f"{entry.path}: the link leads nowhere. Fetch the file, or remove the link."
                )
    except OSError as error:
        raise SourceError(f"{folder}: cannot be listed ({error}). Check its rights.") from error


def _has_siblings(path: Path, entries: list[os.DirEntry[str]]) -> bool:
    """Whether others beside it have its suffix, so that it is missing data and not a stray."""
    return bool(path.suffix) and sum(entry.name.endswith(path.suffix) for entry in entries) > 1


def _may_hold_data(folder: str) -> bool:
    """Whether a folder is worth listing on a web server, where each file takes a request."""
    return not (_BULK_OF_A_STORE.search(folder) or any(map(_is_clutter_folder, folder.split("/"))))


def _is_clutter_folder(name: str) -> bool:
    return name in ("__MACOSX", "__pycache__", "lost+found") or (
        name.startswith(".") and name != ".minari"
    )


def _is_store(folder: Path) -> bool:
    """Whether a folder is a store.

    A target inside the source's folder must not look like a change to the source.
    """
    return os.path.isfile(folder / _STORE_SIGN)


def _in_natural_order(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: (natural_key(file.address), file.address))
