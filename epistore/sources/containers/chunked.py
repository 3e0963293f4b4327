"""An array that is decoded a chunk of rows at a time."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epistore.core.rows import Array, Rows, sliced_rows


class ChunkedArray:
    """The last chunk is kept, so slices taken in order decode each chunk once.

    `starts` holds the first row of each chunk, and `decode` gives the chunk of that number.
    """

    def __init__(
        self,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        starts: Sequence[int],
        decode: Callable[[int], Array],
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self._starts = starts
        self._decode = decode
        self._last: tuple[int, Array] | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        numbers = range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1))
        pieces = [
            self._chunk(n)[max(0, start - self._starts[n]) : stop - self._starts[n]]
            for n in numbers
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _chunk(self, number: int) -> Array:
        if self._last is None or self._last[0] != number:
            self._last = None  # freed before the next is allocated
            self._last = number, self._decode(number)
        return self._last[1]


def rows_between(array: ChunkedArray | Array, start: int, stop: int) -> Rows:
    """Rows `start:stop`: lazy if they are numbers, while text has to be in memory."""
    return sliced_rows(array, start, stop) if array.dtype.kind in "biufc" else array[start:stop]
