"""Reading one field across all parts of a store. All values are read through here.

A `Fetcher` first makes the rows readable. Raw rows are then taken from a `RowTable`, and the rest
are decoded by `read_in_runs`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from epistore.core.fields import Field
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.core.slots import Read, ReadCost, Slots, positions_in, positions_or_all, take
from epistore.format.codecs import RAW
from epistore.format.column import Column
from epistore.format.part import Part, is_per_step
from epistore.reading.page_cache import PageCacheWatch, disk_reads
from epistore.reading.row_table import RowTable
from epistore.reading.runs import read_in_runs

# A smaller field is soon wholly in the page cache, so it gains nothing from hints to the kernel.
_MIN_READ_AHEAD_BYTES = 2**24
# Rows up to this size are copied a window at a time, although that takes two copies.
_NARROW_ROW_BYTES = 256
_SAMPLED_PARTS = 4


class Fetcher(ABC):
    """Makes the rows of a field readable: in one table where it can, and else in their columns.

    `MappedFiles` does so for a store on this machine, and `CachedFiles` for one that is fetched.
    """

    first_rows: Array
    """Where each part starts in the table."""
    cache_size: int | None = None
    """The room for what was fetched. None for a store that is read where it lies."""

    def __init__(self, name: str, field: Field, parts: Sequence[Part], uses_table: bool) -> None:
        self.name, self.field, self.parts, self.uses_table = name, field, parts, uses_table
        self.row_counts = [
            part.entry.steps if is_per_step(name) else part.entry.episodes for part in parts
        ]

    @property
    @abstractmethod
    def table(self) -> RowTable: ...

    @abstractmethod
    def open(self, parts: Array) -> None:
        """Open the field's column in these parts. Raises if their metadata is damaged."""

    @abstractmethod
    def fetch(self, slots: Slots) -> Array | bool:
        """Make these rows readable. Returns which samples are in the table, or one bool for all."""

    def will_need(self, slots: Slots) -> None:  # noqa: B027
        """Start fetching these rows in the background, for a later `fetch`."""

    def read_ahead(self, index: Array) -> None:  # noqa: B027
        """Have the disk start on these rows of the table."""


class FieldReader:
    """The `StoredValues` of one field.

    It pickles as the list of its parts, so that another process reads the very same files.
    """

    def __init__(
        self,
        kind: type[Fetcher],
        name: str,
        field: Field,
        parts: Sequence[Part],
        resize: Resize | None = None,
    ) -> None:
        self.field = field if resize is None else resize.field(field)
        self._name, self._parts, self._resize = name, parts, resize
        self._fetcher = kind(name, field, parts, resize is None and field.kind == "array")
        self._is_narrow = 0 < self.field.step_bytes <= _NARROW_ROW_BYTES
        is_large = sum(self._fetcher.row_counts) * field.step_bytes >= _MIN_READ_AHEAD_BYTES
        self.page_cache = PageCacheWatch() if is_large and field.kind == "array" else None

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [(type(part), part.root, part.entry, part.fields) for part in self._parts]
        return _reopen, (type(self._fetcher), self._name, self._fetcher.field, parts, self._resize)

    def gather(self, *reads: Read) -> None:
        reads_before = disk_reads() if self.page_cache else 0
        is_cold = self.page_cache is not None and self.page_cache.is_cold
        contiguous = [_contiguous(read, self.field) for read in reads]
        to_decode = []
        for read in map(_within_episodes, contiguous):
            in_table = self._fetcher.fetch(read.slots)
            if in_table is False or (in_table is not True and not in_table.any()):
                to_decode.append(read)
            elif in_table is True or in_table.all():
                self._take_from_table(read, is_cold)
            else:
                self._take_from_table(read.only(np.flatnonzero(in_table)), is_cold)
                to_decode.append(read.only(np.flatnonzero(~in_table)))
        if to_decode:
            read_in_runs(to_decode, self._name, self.field, self._parts, self._resize, is_cold)
        for read, done in zip(reads, contiguous, strict=True):
            if done is not read:
                read.out[positions_or_all(read.at)] = done.out
        if self.page_cache:
            self.page_cache.observe(reads_before)

    def open(self, parts: Array) -> None:
        self._fetcher.open(parts)

    def will_need(self, slots: Slots) -> None:
        self._fetcher.will_need(slots.within_episodes())

    def cost(self) -> ReadCost:
        columns = self._sampled_columns(np.arange(len(self._parts)))
        rows = max(1, sum(column.rows for column in columns))
        lead_in = sum(column.lead_in * column.rows for column in columns) / rows
        stored_bytes = sum(column.size for column in columns) / rows
        return ReadCost(lead_in, stored_bytes, self._fetcher.cache_size)

    def needs_decoding(self, parts: Array) -> bool:
        if self.field.kind != "array" or len(self.field.shape) < 3:
            return False
        is_resized = self._resize is not None
        return is_resized or any(
            c.codec is not RAW for c in self._sampled_columns(np.unique(parts))
        )

    def dimensions(self, slots: Slots, chosen: slice) -> Array:
        """A slice of each flattened row. From a table, only those values are read."""
        if not np.all(self._fetcher.fetch(slots)):
            return take(self, slots).reshape(*slots.rows.shape, -1)[..., chosen]
        rows = self._fetcher.table.rows
        values: Array = rows.reshape(len(rows), -1)[self._table_rows(slots), chosen]
        return values

    def _sampled_columns(self, parts: Array) -> list[Column]:
        """The columns of a few of these parts: always the same, so that all ranks judge alike."""
        few = parts[:: max(1, -(-len(parts) // _SAMPLED_PARTS))]
        self.open(few)
        return [self._parts[part].column(self._name) for part in few.tolist()]

    def _take_from_table(self, read: Read, is_cold: bool) -> None:
        (slots, out, at), fetcher = read, self._fetcher
        if self._is_narrow and not is_cold and (windows := slots.consecutive()) is not None:
            if len(windows.padded) < len(slots):
                first_rows = windows.first_rows + self._first_rows(slots)
                first_rows[windows.padded] = 0  # may start outside the table, so see below
                fetcher.table.take_windows(first_rows, out, at)
            if not len(windows.padded):
                return
            slots, at = windows.padded_slots, positions_in(at, windows.padded)
        index = self._table_rows(slots)
        if is_cold and index.size:
            fetcher.read_ahead(index)
        fetcher.table.take(index, out, at)

    def _first_rows(self, slots: Slots) -> Array:
        """Where each sample's part starts in the table, or one number if there is one part."""
        first_rows = self._fetcher.first_rows
        return first_rows[:1] if len(self._parts) == 1 else first_rows.take(slots.parts)

    def _table_rows(self, slots: Slots) -> Array:
        """Each slot's row of the table. Padding gets row 0, which is all zeros."""
        index: Array = slots.rows + self._first_rows(slots)[:, None]
        if slots.real is not None:
            index *= slots.real
        return index


def _contiguous(read: Read, field: Field) -> Read:
    """The read itself if its target is contiguous and of the field's dtype, else one that is.

    The caller then copies from the new target to the real one.
    """
    dtype = field.array_dtype
    if read.out.flags.c_contiguous and read.out.dtype == dtype:
        return read
    return Read(read.slots, np.empty((len(read.slots), *read.out.shape[1:]), dtype))


def _within_episodes(read: Read) -> Read:
    """The same read, split so that no sample spans episodes."""
    slots, out, at = read
    if (apart := slots.within_episodes()) is slots:
        return read
    places = None if at is None else (at[:, None] * slots.width + np.arange(slots.width)).ravel()
    return Read(apart, out.reshape(len(out) * slots.width, 1, *out.shape[2:]), places)


def _reopen(
    kind: type[Fetcher], name: str, field: Field, parts: list[Any], resize: Resize | None
) -> FieldReader:
    return FieldReader(kind, name, field, [new(*place) for new, *place in parts], resize)
