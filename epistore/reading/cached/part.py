"""A part that is fetched. Its columns are the usual ones, and get their bytes from the cache."""

import os
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import StoreError
from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.format import nodes
from epistore.format.column import Column
from epistore.format.disk import Bytes
from epistore.format.part import ATTRS, SEQ_LENGTHS, Part
from epistore.format.record import PartEntry
from epistore.io.cache import key_of
from epistore.io.cached_path import CachedPath, afresh, passing_through
from epistore.io.mapping import PAGE, Region
from epistore.io.transfer import ChangedError, MissingError
from epistore.reading.excerpts import TEXT_STEP_BYTES, first_episodes

# The episodes of a narrow field are fetched many at a time, and those of others one by one.
_NARROW_STEP_BYTES = 2**10
_EXCERPT_BYTES = 2**18
# For this many bytes or more, mapping costs less than reading.
_MIN_MAPPED_BYTES = 2**18

T = TypeVar("T")


def is_narrow(field: Field) -> bool:
    return field.kind == "array" and len(field.shape) < 3 and field.step_bytes <= _NARROW_STEP_BYTES


def excerpt_rows(field: Field) -> int:
    """About how many rows an excerpt has. Only the field decides, so all processes cut alike."""
    if field.kind == "text":
        return _EXCERPT_BYTES // TEXT_STEP_BYTES or 1
    if not is_narrow(field):
        return 1
    return _EXCERPT_BYTES // max(1, field.step_bytes) or 1


class CachedPart(Part):
    def __init__(self, root: CachedPath, entry: PartEntry, fields: Mapping[str, Field]) -> None:
        super().__init__(root, entry, fields)
        self.cache = root.cache
        self._origin = Part(root, entry, fields)
        self._cached: dict[str, CachedColumn] = {}

    def stored_column(self, name: str) -> Column:
        return self.cached(name).column

    def cached(self, name: str) -> "CachedColumn":
        if name not in self._cached:
            column = self.at_origin(lambda part: part.stored_column(name).loaded())
            self._cached.setdefault(name, CachedColumn(self, name, column))
        return self._cached[name]

    def stored_checksums(self, name: str) -> Array:
        return self.at_origin(lambda part: part.stored_checksums(name))

    def load_bounds(self) -> None:
        self.bounds = self.at_origin(lambda part: part.bounds)

    @cached_property
    def has_final(self) -> dict[str, Array]:
        self.stored_checksums(SEQ_LENGTHS)  # fetches the header, with a second try if need be
        return super().has_final

    def at_origin(self, ask: Callable[[Part], T]) -> T:
        """Call a function with the part as the server has it. If that fails, try again uncached.

        A transfer may have gone wrong, or the same files may have been uploaded again. So only a
        fault that is still there the second time is the store's.
        """
        try:
            return ask(self._origin)
        except (StoreError, ChangedError, MissingError):
            origin = Part(self.root, self.entry, self.fields)
        with afresh():
            answer = ask(origin)
        self._origin = origin
        return answer

    def key_of(self, name: str, first: int, stop: int) -> str:
        """The cache's key for the episodes `first:stop` of a column."""
        return key_of(f"{self.root}/{self.folder_of(name)}/{name}", first, stop)


class CachedColumn:
    """The bytes of a column's rows, from excerpts that are fetched whenever they are missing.

    An excerpt is checked against its episodes' checksums on its way into the cache, and again
    when a process first reads it, since the cache's own disk may have damaged it.
    """

    def __init__(self, part: CachedPart, name: str, origin: Column) -> None:
        self._part, self._name, self._cache = part, name, part.cache
        self._bounds = bounds = part.episode_bounds(name)
        rows = len(bounds) if name == ATTRS else excerpt_rows(origin.field)
        self._episode_edges: list[int] = [*first_episodes(bounds, rows).tolist(), len(bounds) - 1]
        """The first episode of each excerpt, and then the number of episodes."""
        ranges = [
            origin.byte_range(*each) for each in pairwise(bounds[self._episode_edges].tolist())
        ]
        self._byte_edges = [*(start for start, _ in ranges), ranges[-1][1]]
        """Where each excerpt starts in the column's file, and then where the last one ends."""
        self._checked: set[int] = set()
        self.end = self._byte_edges[-1]
        self.column = origin.reading_from(self)

    def fetch(self, first_episode: int) -> None:
        """Have the excerpt that starts with this episode in the cache."""
        number = bisect_right(self._episode_edges, first_episode) - 1
        os.close(self._cache.open(self._key(number), partial(self._download, number)))

    def read_into(self, offset: int, out: Array) -> None:
        while len(out):
            number = bisect_right(self._byte_edges, offset) - 1
            count = min(len(out), self._byte_edges[number + 1] - offset)
            with self._entry(number) as entry:
                entry.read_into(offset, out[:count])
            offset, out = offset + count, out[count:]

    def mapped(self, start: int, stop: int) -> memoryview | None:
        """The bytes `start:stop` without a copy, or None if they are few or span excerpts.

        The excerpt keeps its disk space while the view is held, even if it is evicted.
        """
        number = bisect_right(self._byte_edges, start) - 1
        if stop - start < _MIN_MAPPED_BYTES or stop > self._byte_edges[number + 1]:
            return None
        with self._entry(number) as entry:
            return entry.mapped(start, stop)

    @contextmanager
    def _entry(self, number: int) -> Iterator["_CacheEntry"]:
        """Open an excerpt, fetching it if it is missing, and once more if the cache damaged it."""
        key = self._key(number)
        for _ in range(2):
            file = self._cache.open(key, partial(self._download, number))
            try:
                entry = _CacheEntry(file, *self._byte_edges[number : number + 2])
                if entry.is_whole() and (number in self._checked or self._is_sound(number, entry)):
                    self._checked.add(number)
                    yield entry
                    return
            finally:
                os.close(file)
            self._cache.discard(key)
            self._checked.discard(number)
        raise StoreError(
            f"{self._cache.folder}: the cache does not give back what was written to it. Check "
            "the disk, or give another cache=."
        )

    def _key(self, number: int) -> str:
        return self._part.key_of(self._name, *self._episode_edges[number : number + 2])

    def _is_sound(self, number: int, entry: "_CacheEntry") -> bool:
        self._part.stored_checksums(self._name)  # a failure to fetch them is not the entry's
        with suppress(StoreError):
            deque(self._checked_pieces(self._part, self.column.reading_from(entry), number), 0)
            return True
        return False

    def _download(self, number: int) -> int:
        """Fetch an excerpt into the cache. Returns the descriptor of its open file."""

        def write(origin: Part, folder: Path) -> Path:
            column = origin.stored_column(self._name).loaded()
            origin.stored_checksums(self._name)  # fetched now, so that the cache keeps them
            with passing_through(), (folder / "excerpt").open("wb") as file:
                for piece in self._checked_pieces(origin, column, number):
                    file.write(piece if isinstance(piece, bytes) else piece.data)
            return folder / "excerpt"

        key, size = self._key(number), self._byte_edges[number + 1] - self._byte_edges[number]
        return self._part.at_origin(
            lambda origin: self._cache.add(key, size, partial(write, origin), waits=True)
        )

    def _checked_pieces(self, part: Part, column: Column, number: int) -> Iterator[Bytes]:
        """The bytes of an excerpt. After the last piece, it raises if a checksum fails."""
        first, stop = self._episode_edges[number : number + 2]
        found = [0] * (stop - first)
        yield from column.summed_pieces(self._bounds[first : stop + 1].tolist(), found)
        for episode in first + np.flatnonzero(
            part.stored_checksums(self._name)[first:stop] != found
        ):
            cause = f"episode {episode} of this part fails its checksum"
            raise nodes.damaged(column.file.path, cause)


class _CacheEntry:
    """An open entry of the cache, which holds the bytes `start:end` of a column's file."""

    def __init__(self, file: int, start: int, end: int) -> None:
        self._file, self._start, self.end = file, start, end

    def is_whole(self) -> bool:
        return os.fstat(self._file).st_size == self.end - self._start

    def read_into(self, offset: int, out: Array) -> None:
        while len(out):
            if not (count := os.preadv(self._file, [out.data], offset - self._start)):
                raise StoreError("a file of the cache was cut off while it was read. Try again.")
            offset, out = offset + count, out[count:]

    def mapped(self, start: int, stop: int) -> memoryview:
        region = Region(size := -(-(stop - self._start) // PAGE) * PAGE)
        region.place(0, self._file, size)
        return region.bytes.data[start - self._start : stop - self._start]
