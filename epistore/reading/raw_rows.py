"""The raw columns of a field, from all parts, as one NumPy array.

With one array, a batch is one `np.take` however many parts it touches. Row 0 is all zeros, so
padding is a row like any other.
"""

import math
from collections.abc import Sequence

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, as_bytes
from epistore.core.slots import Consecutive, Read, Slots, positions_in
from epistore.format.array_file import ArrayFile
from epistore.io.mapping import PAGE, Region, may_reserve

# A process may hold only so many mappings, so a field whose columns are smaller than this is
# copied instead. But every worker pays for its own copy, so only a small field is.
MIN_MAPPED_BYTES = 2**16
_MAX_COPIED_BYTES = 2**23
# Up to here, copying a row at a time costs more than copying each window twice.
_NARROW_ROW_BYTES = 256
# The first of those two copies is made in pieces that stay in a core's cache.
_CACHED_BYTES = 2**17
# From here on, a call per sample costs less than a second copy.
_WIDE_SAMPLE_BYTES = 2**15


class RawRows:
    def __init__(self, field: Field, rows_per_part: Sequence[int], maps: bool = True) -> None:
        """Raises MemoryError, OverflowError or OSError if the process has no room for it."""
        self._step_bytes = field.step_bytes
        total, parts = sum(rows_per_part) * self._step_bytes, len(rows_per_part)
        most_copied = min(MIN_MAPPED_BYTES * parts, max(_MAX_COPIED_BYTES, PAGE * parts))
        is_mapped = maps and total > most_copied
        # A file can only be mapped at a page boundary, and it must start at a whole row.
        stride = PAGE // math.gcd(PAGE, self._step_bytes) if is_mapped else 1
        bounds = np.cumsum([-(-rows // stride) * stride for rows in (1, *rows_per_part)])
        shape, size = (int(bounds[-1]), *field.shape), int(bounds[-1]) * self._step_bytes
        if not may_reserve(size):
            raise MemoryError
        self._first_rows: Array = bounds[:-1]
        self._region = Region(size) if is_mapped else None
        if self._region is None:
            self._rows: Array = np.zeros(shape, field.dtype)
        else:
            self._rows = self._region.bytes.view(field.dtype).reshape(shape)
        self._windows: dict[int, Array] = {}

    def load(self, part: int, file: ArrayFile) -> bool:
        """Make a part's rows appear. False if its file could not be mapped."""
        first = int(self._first_rows[part])
        if self._region is None:
            file.read_into(0, as_bytes(self._rows[first : first + file.rows]))
            return True
        return file.place(self._region, first * self._step_bytes, file.rows * self._step_bytes)

    def fill(self, part: int, row: int, values: Array) -> None:
        """Make some of a part's rows appear, in an array that maps no files."""
        first = int(self._first_rows[part]) + row
        self._rows[first : first + len(values)] = values

    def gather(self, read: Read, is_cold: bool) -> None:
        """`read.out` must be contiguous."""
        slots, out, at = read
        is_narrow = 0 < self._step_bytes <= _NARROW_ROW_BYTES
        if is_narrow and not is_cold and (windows := slots.consecutive()) is not None:
            if len(windows.exceptions) < len(slots.parts):
                self._copy_windows(windows, read)
            if not len(windows.exceptions):
                return
            slots, at = windows.exception_slots, positions_in(at, windows.exceptions)
        index = self._index(slots)
        if is_cold and index.size:
            self._prefetch(index)
        take_into(self._rows, index, out, at)

    def dimensions(self, slots: Slots, chosen: slice) -> Array:
        """Some values of each row, without touching the others."""
        flat = self._rows.reshape(len(self._rows), -1)
        values: Array = flat[self._index(slots), chosen]
        return values

    def _index(self, slots: Slots) -> Array:
        index: Array = slots.rows + self._first_rows[slots.parts][:, None]
        if slots.real is not None:
            index *= slots.real
        return index

    def _copy_windows(self, wanted: Consecutive, read: Read) -> None:
        """One copy per window, not per row."""
        windows = self._windows_of(read.out.shape[1])
        index = wanted.first_rows + self._first_rows[read.slots.parts]
        index[wanted.exceptions] = 0  # these may start outside the array, and are written again
        out, count = read.out.reshape(-1).view(windows.dtype), 1 + _CACHED_BYTES // windows.itemsize
        for start in range(0, len(index), count):
            some = slice(start, start + count)
            out[some if read.at is None else read.at[some]] = windows[index[some]]

    def _windows_of(self, length: int) -> Array:
        """A view whose element i is the `length` rows from row i on, as one opaque value."""
        if length not in self._windows:
            window = np.dtype((np.void, length * self._step_bytes))
            count, memory = len(self._rows) - length + 1, as_bytes(self._rows)
            self._windows[length] = np.ndarray(count, window, memory.data, strides=self._step_bytes)
        return self._windows[length]

    def _prefetch(self, index: Array) -> None:
        if self._region is not None:
            rows = np.sort(index, axis=None)
            gaps = np.flatnonzero(np.diff(rows) > 1)
            starts, stops = rows[np.append(0, gaps + 1)], rows[np.append(gaps, -1)] + 1
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                self._region.will_need(start * self._step_bytes, (stop - start) * self._step_bytes)


def take_into(rows: Array, index: Array, out: Array, at: Array | None) -> None:
    """`out[at] = rows[index]`, with a single copy wherever that is faster."""
    # In any mode but "clip", NumPy takes into a buffer of its own and copies that.
    if at is None:
        rows.take(index, axis=0, out=out, mode="clip")
    elif out[:1].nbytes < _WIDE_SAMPLE_BYTES:
        out[at] = rows.take(index, axis=0, mode="clip")
    else:
        for sample, position in zip(index, at.tolist(), strict=True):
            rows.take(sample, axis=0, out=out[position], mode="clip")
