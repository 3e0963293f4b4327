"""A snapshot of a store that is fetched."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from epistore.core.errors import UsageError
from epistore.core.rows import Array
from epistore.format.part import Part
from epistore.format.record import PartEntry, Record, looks_like_url
from epistore.io.cache import Cache, default_folder
from epistore.io.cached_path import CachedPath
from epistore.io.path import RemotePath
from epistore.io.threads import in_parallel
from epistore.io.url import UrlPath
from epistore.reading.cached.files import CachedFiles
from epistore.reading.cached.part import CachedPart
from epistore.reading.marks import CommitMark, mark_of, marked_record
from epistore.reading.origin import fetch_record, record_at
from epistore.reading.snapshot import Snapshot

DEFAULT_CACHE_BYTES = 20 * 10**9

T = TypeVar("T")


class CachedSnapshot(Snapshot):
    """A store on a server or a slow mount, read through a cache.

    For a server, `root` is a pure path that holds the address without its credentials.
    """

    _FETCHER = CachedFiles

    def __init__(
        self, origin: Path | RemotePath, cache: Cache, record: Record, earlier: Sequence[Part] = ()
    ) -> None:
        self._cached_root = CachedPath(origin, cache)
        self._cache = cache
        self._is_mounted = isinstance(origin, Path)
        root = origin if isinstance(origin, Path) else cast(Path, UrlPath(str(origin)))
        super().__init__(root, record, earlier)
        self.origin = origin

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.origin, self._cache.folder, self._cache.size, mark_of(self.record))

    def _with_record(self, record: Record) -> Snapshot:
        return CachedSnapshot(self.origin, self._cache, record, self.parts)

    def _new_part(self, entry: PartEntry) -> Part:
        part = CachedPart(self._cached_root, entry, self.fields)
        if self._is_mounted:  # as for any local store, so that a Writer keeps a part that it joins
            part.hold = super()._new_part(entry).hold
        return part

    def _bounds(self) -> list[Array]:
        """The record of a store from version 0.1 lacks the lengths, so those are fetched."""
        parts = cast(list[CachedPart], self.parts)
        in_parallel(CachedPart.load_bounds, [part for part in parts if not part.entry.lengths])
        return [part.bounds for part in parts]

    def _map(self, function: Callable[[Part], T], parts: Sequence[Part]) -> list[T]:
        return in_parallel(function, parts)


def open_cached(
    origin: Path | RemotePath,
    folder: str | os.PathLike[str] | None,
    size: int | None,
    partial: bool,
) -> CachedSnapshot:
    if folder is None:
        folder = default_folder()
    if looks_like_url(folder):
        raise UsageError("cache cannot be a URL. Give a folder on this machine.")
    cache = Cache(Path(os.path.expanduser(folder)).resolve(), size or DEFAULT_CACHE_BYTES)
    if isinstance(origin, RemotePath):
        origin, record = fetch_record(origin, partial)
    elif cache.folder.is_relative_to(origin):
        raise UsageError(f"{cache.folder}: this lies inside the store. Choose another cache.")
    else:
        record = record_at(origin, partial)
    return CachedSnapshot(origin, cache, record)


def _reopen(origin: Path | RemotePath, folder: Path, size: int, mark: CommitMark) -> CachedSnapshot:
    return CachedSnapshot(origin, Cache(folder, size), marked_record(origin, mark))
