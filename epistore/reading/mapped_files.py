"""Reading a store on this machine, by mapping its files into memory."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.fields import Field
from epistore.core.rows import Array, as_bytes
from epistore.core.slots import Slots
from epistore.format.column import Column
from epistore.format.part import Part
from epistore.io.mapping import PAGE, Region, may_reserve
from epistore.reading.checking import Checker
from epistore.reading.field_reader import Fetcher
from epistore.reading.row_table import RowTable

# A process may hold only so many mappings, so columns that are on average smaller than the first
# size are copied instead. Every worker pays for its own copy, so the second limits their total.
MIN_MAPPED_BYTES = 2**16
_MAX_COPIED_BYTES = 2**23
# Touching a mapped page of a file that was cut short is a bus error. So each read checks the sizes
# of two of its files, and of one more for each so many bytes, which takes no noticeable time.
_BYTES_PER_SIZE_CHECK = 2**20


class MappedFiles(Fetcher):
    """The raw columns of all parts are mapped side by side, as one table.

    A part is opened when a read first touches it. No locks are taken, since a fork could inherit
    one that is held. Opening a part twice is harmless instead.
    """

    def __init__(self, name: str, field: Field, parts: Sequence[Part], uses_table: bool) -> None:
        super().__init__(name, field, parts, uses_table)
        self._opened: set[int] = set()
        self._columns: dict[int, Column] = {}
        self._step_bytes = field.step_bytes
        self._is_in_table = np.zeros(len(parts), bool)
        self._are_all_in_table = False
        total = sum(self.row_counts) * field.step_bytes
        most_copied = min(MIN_MAPPED_BYTES * len(parts), max(_MAX_COPIED_BYTES, PAGE * len(parts)))
        self._maps_table = total > most_copied
        # A file can only be mapped at a page boundary, and it must start at a whole row.
        stride = PAGE // math.gcd(PAGE, field.step_bytes) if self._maps_table else 1
        self.first_rows = np.cumsum([-(-rows // stride) * stride for rows in (1, *self.row_counts)])
        self._tables: list[tuple[RowTable, Region | None]] = []
        """The table and its mapped region. A list, since two threads may each make one at once:
        both then use the first."""

    @property
    def table(self) -> RowTable:
        return self._tables[0][0]

    def open(self, parts: Array) -> None:
        if self._are_all_in_table:
            return
        for part in set(parts[~self._is_in_table[parts]].tolist()) - self._opened:
            column = self._columns[part] = self.parts[part].column(self.name)
            is_plain = column.plain_file is not None or self.parts[part].amends(self.name)
            if not (self.uses_table and is_plain):
                column.map()
            elif self._add_to_table(part, column):
                self._is_in_table[part] = True
                self._are_all_in_table = bool(self._is_in_table.all())
            self._opened.add(part)

    def fetch(self, slots: Slots) -> Array | bool:
        parts = slots.parts
        self.open(parts)
        touched = [0]
        if len(self.parts) > 1:
            count = 2 + len(parts) * slots.width * self._step_bytes // _BYTES_PER_SIZE_CHECK
            touched = np.bincount(parts).nonzero()[0][:count].tolist()
        for part in touched if len(parts) else ():
            self._columns[part].check_not_cut()
        self._checker.check(slots)
        return self._are_all_in_table or self._is_in_table[parts]

    def read_ahead(self, index: Array) -> None:
        if (region := self._tables[0][1]) is not None:
            rows, step_bytes = np.sort(index, axis=None), self._step_bytes
            gaps = np.flatnonzero(np.diff(rows) > 1)
            starts, stops = rows[np.append(0, gaps + 1)], rows[np.append(gaps, -1)] + 1
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                region.will_need(start * step_bytes, (stop - start) * step_bytes)

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.name, self.field, self.parts, sum(self.row_counts))

    def _add_to_table(self, part: int, column: Column) -> bool:
        """Make a part's rows appear in the table. False if the process has no room for that."""
        count, step_bytes = int(self.first_rows[-1]), self._step_bytes
        if not self._tables and may_reserve(count * step_bytes):
            with suppress(OSError, OverflowError, MemoryError):
                if self._maps_table:
                    new = Region(count * step_bytes)
                    self._tables.append((RowTable(self.field, count, lambda _: new.bytes), new))
                else:
                    self._tables.append((RowTable(self.field, count), None))
        if not self._tables:
            return False
        (table, region), first = self._tables[0], int(self.first_rows[part])
        if region is None:
            table.rows[first : first + column.rows] = column.read()
        elif column.plain_file is None:  # labels and masks that were edited, which are small
            region.fill(first * step_bytes, as_bytes(column.read()))
        else:
            return column.plain_file.place(region, first * step_bytes, column.rows * step_bytes)
        return True
