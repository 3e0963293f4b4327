"""One field across all parts of a store. Every read of values goes through here."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from epistore.core.fields import Field
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.core.slots import Read, ReadCost, Slots, all_or, take
from epistore.format.array_file import ArrayFile
from epistore.format.column import Column
from epistore.format.part import Part, is_per_step
from epistore.reading.raw_rows import RawRows
from epistore.reading.runs import naming_steps, read_in_runs
from epistore.reading.warmth import Warmth, disk_reads

# Smaller fields are soon cached whole, whatever the kernel reads around a fault.
_MIN_PREFETCHED_BYTES = 2**24
# Touching a mapped page that has been cut off is a bus error. Sizes are checked before mapping,
# and afterwards for as many parts of a batch as takes no noticeable time.
_BYTES_PER_SIZE_CHECK = 2**20
_SAMPLED_PARTS = 4

T = TypeVar("T")


class FieldReader:
    """Raw columns are read through one mapped array, and all others in runs of rows.

    A part is opened when a read first touches it. No locks are taken, since a fork could inherit
    one that is held. Opening a part twice is harmless instead.
    """

    def __init__(
        self, name: str, field: Field, parts: Sequence[Part], resize: Resize | None = None
    ) -> None:
        self.field = field if resize is None else resize.field(field)
        self._resize = resize
        self._name = name
        self._parts = parts
        per_step = is_per_step(name)
        self._rows = [part.entry.steps if per_step else part.entry.episodes for part in parts]
        # Numbers for the rows of all parts, with a gap after each part, so that no run spans two.
        self._first_numbers = np.cumsum([0, *self._rows]) + np.arange(len(parts) + 1)
        self._columns: dict[int, Column] = {}
        self._raw: list[RawRows] = []
        self._is_raw = np.zeros(len(parts), bool)
        self._are_all_raw = False
        is_large = sum(self._rows) * field.step_bytes >= _MIN_PREFETCHED_BYTES
        self.warmth = Warmth() if is_large and field.kind == "array" else None

    def gather(self, *reads: Read) -> None:
        reads_before = disk_reads() if self.warmth else 0
        is_cold = self.warmth is not None and self.warmth.is_cold
        direct = [as_direct(read, self.field) for read in reads]
        rest = []
        for read in direct:
            is_raw = self.open(read.slots.parts)
            self._check_sizes(read)
            if is_raw:
                self._raw[0].gather(read, is_cold)
            elif (raw := self._is_raw[read.slots.parts]).any():
                self._raw[0].gather(read.only(np.flatnonzero(raw)), is_cold)
                rest.append(read.only(np.flatnonzero(~raw)))
            else:
                rest.append(read)
        if rest:
            with naming_steps(self._name, self._parts, self._columns):
                read_in_runs(
                    rest, self.field, self._columns, self._first_numbers, self._resize, is_cold
                )
        copy_back(reads, direct)
        if self.warmth:
            self.warmth.observe(reads_before)

    def will_need(self, slots: Slots) -> None:
        """Say ahead of time that these rows will be read. A local store has nothing to fetch."""

    def cost(self) -> ReadCost:
        return read_cost([part.column(self._name) for part in sampled(self._parts)])

    def dimensions(self, slots: Slots, chosen: slice) -> Array:
        """Some of the values of each row, which is flattened."""
        if self.open(slots.parts):
            return self._raw[0].dimensions(slots, chosen)
        return take(self, slots).reshape(*slots.rows.shape, -1)[..., chosen]

    def open(self, parts: Array) -> bool:
        """Open and check these parts. True if all of them are in the mapped array."""
        if self._are_all_raw:
            return True
        for part in set(parts[~self._is_raw[parts]].tolist()) - self._columns.keys():
            column = self._parts[part].column(self._name)
            plain_file = None if self._resize else column.plain_file
            if plain_file is None:
                column.file.map()
            is_raw = plain_file is not None and self._load_raw(part, plain_file)
            self._columns[part] = column
            if is_raw:
                self._is_raw[part] = True
                self._are_all_raw = bool(self._is_raw.all())
        return bool(self._raw and self._is_raw[parts].all())

    def _load_raw(self, part: int, file: ArrayFile) -> bool:
        if not self._raw:
            with suppress(OSError, OverflowError, MemoryError):
                self._raw.append(RawRows(self.field, self._rows))
        # If two threads made one at once, both use the first.
        return bool(self._raw) and self._raw[0].load(part, file)

    def _check_sizes(self, read: Read) -> None:
        parts = read.slots.parts
        touched = np.flatnonzero(np.bincount(parts)) if len(self._parts) > 1 else parts[:1]
        for part in touched[: 2 + read.out.nbytes // _BYTES_PER_SIZE_CHECK].tolist():
            self._columns[part].file.check_not_cut()


def as_direct(read: Read, field: Field) -> Read:
    """A read whose target is contiguous and of the field's dtype: itself, or a stand-in."""
    dtype = field.array_dtype
    if read.out.flags.c_contiguous and read.out.dtype == dtype:
        return read
    return Read(read.slots, np.empty((len(read.slots.parts), *read.out.shape[1:]), dtype))


def copy_back(reads: Sequence[Read], direct: Sequence[Read]) -> None:
    for read, done in zip(reads, direct, strict=True):
        if done is not read:
            read.out[all_or(read.at)] = done.out


def sampled(parts: Sequence[T]) -> Sequence[T]:
    """A few parts to judge a cost from. Always the same ones, so that all ranks agree on it."""
    return parts[:: max(1, -(-len(parts) // _SAMPLED_PARTS))]


def read_cost(columns: Sequence[Column]) -> ReadCost:
    rows = max(1, sum(column.rows for column in columns))
    lead_in = sum(column.lead_in * column.rows for column in columns) / rows
    return ReadCost(lead_in, sum(column.size for column in columns) / rows)
