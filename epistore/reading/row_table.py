"""Rows of one type as one array, so that a batch is one `np.take` wherever they came from.

A table holds a field's mapped files, the rows of a shuffle buffer, or those kept on a device.
"""

from collections.abc import Callable

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, as_bytes

# `take_windows` copies by way of a temporary array, in pieces that stay in a core's cache.
_CACHED_BYTES = 2**17
# For samples of this size or more, a call per sample costs less than a temporary array.
_WIDE_SAMPLE_BYTES = 2**15


def zeroed_bytes(size: int) -> Array:
    return np.zeros(size, np.uint8)


class RowTable:
    """An array of rows. Row 0 is all zeros, so padding is a row like any other."""

    def __init__(
        self, field: Field, count: int, new_memory: Callable[[int], Array] = zeroed_bytes
    ) -> None:
        """`count` includes row 0. `new_memory` gives so many bytes of zeros."""
        self.field = field
        memory = new_memory(count * field.step_bytes)
        self.rows: Array = memory.view(field.dtype).reshape(count, *field.shape)
        self._windows: dict[int, Array] = {}

    def take(self, index: Array, out: Array, at: Array | None) -> None:
        """`out[at] = rows[index]`, with a single copy wherever that is faster."""
        # In any mode but "clip", NumPy takes into a buffer of its own and copies that.
        is_direct = out.flags.c_contiguous and out.dtype == self.rows.dtype
        if is_direct and at is None:
            self.rows.take(index, axis=0, out=out, mode="clip")
        elif is_direct and at is not None and out[:1].nbytes >= _WIDE_SAMPLE_BYTES:
            for sample, position in zip(index, at.tolist(), strict=True):
                self.rows.take(sample, axis=0, out=out[position], mode="clip")
        else:
            out[... if at is None else at] = self.rows.take(index, axis=0, mode="clip")

    def take_windows(self, first_rows: Array, out: Array, at: Array | None) -> None:
        """As `take`, for consecutive rows from each of `first_rows` on, into a contiguous `out`."""
        windows = self._windows_of(out.shape[1])
        out, count = out.reshape(-1).view(windows.dtype), 1 + _CACHED_BYTES // windows.itemsize
        for start in range(0, len(first_rows), count):
            some = slice(start, start + count)
            out[some if at is None else at[some]] = windows[first_rows[some]]

    def _windows_of(self, length: int) -> Array:
        """A view whose element i is the `length` rows from row i on, as one opaque value."""
        if length not in self._windows:
            step_bytes = self.field.step_bytes
            window = np.dtype((np.void, length * step_bytes))
            count, memory = len(self.rows) - length + 1, as_bytes(self.rows)
            self._windows[length] = np.ndarray(count, window, memory.data, strides=step_bytes)
        return self._windows[length]
