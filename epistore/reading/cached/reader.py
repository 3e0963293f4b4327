"""One field of a store that is fetched: which excerpts a batch needs, and reading from them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np

from epistore.core.fields import Field
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.core.slots import Read, ReadCost, Slots, take
from epistore.format.column import RowError
from epistore.format.part import is_per_step
from epistore.io.cache import Cache
from epistore.io.threads import BACKGROUND, in_parallel
from epistore.reading.cached.part import CachedPart, Excerpt
from epistore.reading.cached.prefetcher import Prefetcher
from epistore.reading.field_reader import as_direct, copy_back, read_cost, sampled
from epistore.reading.raw_rows import RawRows
from epistore.reading.runs import naming_steps, read_in_runs

# The episodes of a narrow field are fetched many at a time, and those of others one by one.
_NARROW_STEP_BYTES = 2**10
_EXCERPT_BYTES = 2**18
_TEXT_STEP_BYTES = 64
# Opening a file for each window is slow for narrow rows, so they are copied into one array. Each
# worker pays for its own copy, so a larger field is read from the files.
MAX_COPIED_BYTES = 2**28
_OPEN_EXCERPTS = 2**12


class CachedReader:
    """How a field is cut into excerpts follows from the record, so all processes agree on it.

    As in `FieldReader`, no locks are taken: doing a thing twice is harmless instead.
    """

    def __init__(
        self,
        name: str,
        field: Field,
        parts: Sequence[CachedPart],
        cache: Cache,
        prefetcher: Prefetcher,
        resize: Resize | None,
    ) -> None:
        self.field = field if resize is None else resize.field(field)
        self._name, self._parts, self._cache, self._resize = name, parts, cache, resize
        self._prefetcher = prefetcher
        rows = [p.entry.steps if is_per_step(name) else p.entry.episodes for p in parts]
        # Rows are numbered through all parts.
        self._part_starts = np.cumsum([0, *rows])
        step_bytes = _narrow_step_bytes(field)
        cuts = [_cuts(part.episode_bounds(name), step_bytes) for part in parts]
        starts = (at + cut for at, cut in zip(self._part_starts, cuts, strict=False))
        self._starts = np.concatenate([*starts, self._part_starts[-1:]])
        """The first row of each excerpt, and the end of the last."""
        self._first_numbers = self._starts + np.arange(len(self._starts))
        self._excerpt = lru_cache(_OPEN_EXCERPTS)(self._new_excerpt)
        self._copy: RawRows | None = None
        if field.kind == "array" and 0 < step_bytes * sum(rows) <= MAX_COPIED_BYTES:
            with suppress(MemoryError):
                self._copy = RawRows(field, rows, maps=False)
        self._is_copied = np.zeros(len(self._starts) - 1, bool)
        self._are_all_copied = False

    def gather(self, *reads: Read) -> None:
        direct = [as_direct(read, self.field) for read in reads]
        if self._copy is None:
            self._read_files(direct)
        else:
            for read in direct:
                in_parallel(self._copy_in, self._missing(read.slots))
                self._copy.gather(read, is_cold=False)
        copy_back(reads, direct)

    def will_need(self, slots: Slots) -> None:
        if self._copy is None:
            self._prefetcher.announce(map(self._excerpt, self._missing(slots)))
        else:  # what is copied cannot be evicted, so it may come however early
            for number in self._missing(slots):
                BACKGROUND.start((self, number), partial(self._copy_in, number))

    def cost(self) -> ReadCost:
        columns = in_parallel(lambda part: part.origin_column(self._name), sampled(self._parts))
        return read_cost(columns)._replace(cache_size=self._cache.size)

    def dimensions(self, slots: Slots, chosen: slice) -> Array:
        return take(self, slots).reshape(*slots.rows.shape, -1)[..., chosen]

    def open(self, parts: Array) -> None:
        """Nothing is opened ahead of a read, so that a warm cache needs no metadata."""

    def _read_files(self, reads: Sequence[Read]) -> None:
        by_excerpt = [self._by_excerpt(read) for read in reads]
        needed = np.unique(np.concatenate([_real_parts(read.slots) for read in by_excerpt]))
        self._prefetcher.note_read(map(self._excerpt, needed.tolist()))
        in_parallel(Excerpt.fetch, [self._excerpt(number) for number in self._not_cached(needed)])
        columns = {n: self._excerpt(n).column_for_one_batch() for n in needed.tolist()}
        try:
            read_in_runs(by_excerpt, self.field, columns, self._first_numbers, self._resize, False)
        except RowError as error:  # its row counts from the start of an excerpt
            number = next(n for n, column in columns.items() if str(column.file.path) == error.path)
            part, start, _ = self._place_of(number)
            column = self._parts[part].origin_column(self._name)
            with naming_steps(self._name, self._parts, {part: column}):
                raise RowError.of(column, start + error.row, ValueError(error.cause)) from None

    def _by_excerpt(self, read: Read) -> Read:
        """The same read with excerpts for parts. A sample may span two, so each slot is one."""
        slots, out, at = read
        width, rows = slots.rows.shape[1], self._rows_of(slots).reshape(-1)
        numbers = self._starts[1:-1].searchsorted(rows, side="right")
        real = None if slots.real is None else slots.real.reshape(-1, 1)
        return Read(
            Slots(numbers, (rows - self._starts[numbers])[:, None], real),
            out.reshape(len(out) * width, 1, *out.shape[2:]),
            None if at is None else (at[:, None] * width + np.arange(width)).reshape(-1),
        )

    def _rows_of(self, slots: Slots) -> Array:
        rows: Array = slots.rows + self._part_starts[slots.parts][:, None]
        return rows

    def _missing(self, slots: Slots) -> list[int]:
        if self._are_all_copied:
            return []
        rows = self._rows_of(slots)
        rows = rows.reshape(-1) if slots.real is None else rows[slots.real]
        numbers = self._starts[1:-1].searchsorted(rows, side="right")
        if self._copy is None:
            return self._not_cached(_distinct(numbers))
        missing: list[int] = _distinct(numbers[~self._is_copied[numbers]]).tolist()
        return missing

    def _not_cached(self, numbers: Array) -> list[int]:
        """The others are marked as used, so that they are the last to be evicted."""
        return [n for n in numbers.tolist() if not self._cache.touch(self._excerpt(n).key)]

    def _copy_in(self, number: int) -> None:
        if self._copy is not None and not self._is_copied[number]:
            excerpt = self._excerpt(number)
            self._cache.touch(excerpt.key)
            part, start, _ = self._place_of(number)
            self._copy.fill(part, start, excerpt.column().read())
            self._is_copied[number] = True
            self._are_all_copied = bool(self._is_copied.all())

    def _new_excerpt(self, number: int) -> Excerpt:
        part, *rows = self._place_of(number)
        first, stop = self._parts[part].episode_bounds(self._name).searchsorted(rows).tolist()
        return Excerpt(self._parts[part], self._name, first, stop)

    def _place_of(self, number: int) -> tuple[int, int, int]:
        """An excerpt's part, and where its rows start and stop within that."""
        part = int(self._part_starts.searchsorted(self._starts[number], side="right")) - 1
        start, stop = (self._starts[number : number + 2] - self._part_starts[part]).tolist()
        return part, start, stop


def _narrow_step_bytes(field: Field) -> int:
    """0 for a field that is not narrow, or whose steps may be of any size."""
    if field.kind != "array":
        return _TEXT_STEP_BYTES if field.kind == "text" else 0
    is_narrow = len(field.shape) < 3 and field.step_bytes <= _NARROW_STEP_BYTES
    return max(1, field.step_bytes) if is_narrow else 0


def _cuts(bounds: Array, step_bytes: int) -> Array:
    """The rows of a column at which an excerpt starts."""
    if not step_bytes:
        return bounds[:-1]
    cuts: Array = bounds[:-1][np.diff(bounds[:-1] * step_bytes // _EXCERPT_BYTES, prepend=-1) > 0]
    return cuts


def _real_parts(slots: Slots) -> Array:
    return slots.parts if slots.real is None else slots.parts[slots.real[:, 0]]


def _distinct(numbers: Array) -> Array:
    """In the order of their first use, which is the order to fetch them in."""
    distinct: Array = numbers[np.sort(np.unique(numbers, return_index=True)[1])]
    return distinct
