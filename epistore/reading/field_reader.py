"""One field across all parts of a store, wherever that lies. All values are read through here.

Rows are first fetched. Those that then lie in a table are taken from it, and the rest are decoded.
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
from epistore.reading.row_table import RowTable
from epistore.reading.runs import read_in_runs
from epistore.reading.warmth import Warmth, disk_reads

# Smaller fields are soon cached whole, whatever the kernel reads around a fault.
_MIN_READ_AHEAD_BYTES = 2**24
# Up to here, copying a row at a time costs more than copying each window twice.
_NARROW_ROW_BYTES = 256
_SAMPLED_PARTS = 4


class Fetcher(ABC):
    """Makes the rows of a field readable: in one table where it can, and else from their column."""

    first_rows: Array
    """Where each part starts in the table."""
    cache_size: int | None = None

    def __init__(self, name: str, field: Field, parts: Sequence[Part], uses_table: bool) -> None:
        self.name, self.field, self.parts, self.uses_table = name, field, parts, uses_table
        self.rows = [p.entry.steps if is_per_step(name) else p.entry.episodes for p in parts]

    @property
    @abstractmethod
    def table(self) -> RowTable: ...

    @abstractmethod
    def open(self, parts: Array) -> None:
        """Raise if the metadata of these parts is damaged."""

    @abstractmethod
    def fetch(self, slots: Slots) -> Array | bool:
        """Returns whether the samples are in the table: one answer for each, or one for all."""

    def will_need(self, slots: Slots) -> None:  # noqa: B027
        """Start on a later `fetch`, without waiting."""

    def read_ahead(self, index: Array) -> None:  # noqa: B027
        """Have the disk start on these rows of the table."""


class FieldReader:
    """It pickles as the list of its parts, so that another process reads the very same files."""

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
        is_large = sum(self._fetcher.rows) * field.step_bytes >= _MIN_READ_AHEAD_BYTES
        self.warmth = Warmth() if is_large and field.kind == "array" else None

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [(type(part), part.root, part.entry, part.fields) for part in self._parts]
        return _reopen, (type(self._fetcher), self._name, self._fetcher.field, parts, self._resize)

    def gather(self, *reads: Read) -> None:
        reads_before = disk_reads() if self.warmth else 0
        is_cold = self.warmth is not None and self.warmth.is_cold
        direct = [_contiguous(read, self.field) for read in reads]
        rest = []
        for read in map(_within_episodes, direct):
            in_table = self._fetcher.fetch(read.slots)
            if in_table is False or (in_table is not True and not in_table.any()):
                rest.append(read)
            elif in_table is True or in_table.all():
                self._take(read, is_cold)
            else:
                self._take(read.only(np.flatnonzero(in_table)), is_cold)
                rest.append(read.only(np.flatnonzero(~in_table)))
        if rest:
            read_in_runs(rest, self._name, self.field, self._parts, self._resize, is_cold)
        for read, done in zip(reads, direct, strict=True):
            if done is not read:
                read.out[positions_or_all(read.at)] = done.out
        if self.warmth:
            self.warmth.observe(reads_before)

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
        """Some of the values of each row, which is flattened. A table's others are not touched."""
        if not np.all(self._fetcher.fetch(slots)):
            return take(self, slots).reshape(*slots.rows.shape, -1)[..., chosen]
        rows = self._fetcher.table.rows
        values: Array = rows.reshape(len(rows), -1)[self._index(slots), chosen]
        return values

    def _sampled_columns(self, parts: Array) -> list[Column]:
        """Always the same few, so that all ranks come to the same judgement."""
        few = parts[:: max(1, -(-len(parts) // _SAMPLED_PARTS))]
        self.open(few)
        return [self._parts[part].column(self._name) for part in few.tolist()]

    def _take(self, read: Read, is_cold: bool) -> None:
        (slots, out, at), fetcher = read, self._fetcher
        if self._is_narrow and not is_cold and (windows := slots.consecutive()) is not None:
            if len(windows.exceptions) < len(slots):
                first_rows = windows.first_rows + self._first_rows(slots)
                first_rows[windows.exceptions] = 0  # these may start outside, and are taken again
                fetcher.table.take_windows(first_rows, out, at)
            if not len(windows.exceptions):
                return
            slots, at = windows.exception_slots, positions_in(at, windows.exceptions)
        index = self._index(slots)
        if is_cold and index.size:
            fetcher.read_ahead(index)
        fetcher.table.take(index, out, at)

    def _first_rows(self, slots: Slots) -> Array:
        """Where each sample's part starts in the table, or one number if there is one part."""
        first_rows = self._fetcher.first_rows
        return first_rows[:1] if len(self._parts) == 1 else first_rows.take(slots.parts)

    def _index(self, slots: Slots) -> Array:
        index: Array = slots.rows + self._first_rows(slots)[:, None]
        if slots.real is not None:
            index *= slots.real
        return index


def _contiguous(read: Read, field: Field) -> Read:
    """A read whose target is contiguous and of the field's dtype: itself, or a stand-in."""
    dtype = field.array_dtype
    if read.out.flags.c_contiguous and read.out.dtype == dtype:
        return read
    return Read(read.slots, np.empty((len(read.slots), *read.out.shape[1:]), dtype))


def _within_episodes(read: Read) -> Read:
    slots, out, at = read
    if (apart := slots.within_episodes()) is slots:
        return read
    places = None if at is None else (at[:, None] * slots.width + np.arange(slots.width)).ravel()
    return Read(apart, out.reshape(len(out) * slots.width, 1, *out.shape[2:]), places)


def _reopen(
    kind: type[Fetcher], name: str, field: Field, parts: list[Any], resize: Resize | None
) -> FieldReader:
    return FieldReader(kind, name, field, [new(*place) for new, *place in parts], resize)
