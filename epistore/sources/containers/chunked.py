"""An array that is decoded a chunk of rows at a time."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epistore.core.rows import Array


class ChunkedArray:
    """An array whose rows are decoded when they are sliced.

    `starts` holds the first row of each chunk, and `decode` gives the chunk of a number. The last
    two chunks are kept, so slices that are taken in order decode each chunk once, even if they
    overlap.
    """

    remark: str | None = None
    """A note for the summary if its field is kept, such as that empty cells became NaN."""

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
        self._held: dict[int, Array] = {}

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
        if number not in self._held:
            # The others are freed before the next is allocated.
            self._held = {n: rows for n, rows in self._held.items() if n == number - 1}
            self._held[number] = self._decode(number)
        return self._held[number]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_held": {}}
