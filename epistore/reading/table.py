"""The raw shards of a column, from all parts, as one NumPy array.

With one array, a batch is one `np.take` however many parts it touches. Row 0 is all zeros, so
padding is a row like any other.
"""

import math
from collections.abc import Sequence

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, as_bytes
from epistore.format.array_file import ArrayFile
from epistore.reading.mapping import PAGE, Region, may_map

# Where the average shard is smaller, a copy is cheaper than a mapping, and mappings are few.
MIN_MAPPED_BYTES = 2**16


class Table:
    def __init__(self, field: Field, rows_per_part: Sequence[int]) -> None:
        """Raises OSError if the process has no address space for it."""
        is_mapped = sum(rows_per_part) * field.step_bytes > MIN_MAPPED_BYTES * len(rows_per_part)
        # A file can only be mapped at a page boundary, and it must start at a whole row.
        stride = PAGE // math.gcd(PAGE, field.step_bytes) if is_mapped else 1
        bounds = np.cumsum([-(-rows // stride) * stride for rows in (1, *rows_per_part)])
        self.first_rows: Array = bounds[:-1]
        self._step_bytes = field.step_bytes
        self._runs: dict[int, Array] = {}
        shape = (int(bounds[-1]), *field.shape)
        self.region = Region(shape[0] * field.step_bytes) if is_mapped else None
        if self.region is None:
            self.rows: Array = np.zeros(shape, field.dtype)
        else:
            self.rows = self.region.bytes.view(field.dtype).reshape(shape)

    def load(self, part: int, shard: ArrayFile) -> bool:
        """Make a part's rows appear. False if no mapping could be had for it."""
        first = int(self.first_rows[part])
        if self.region is None:
            shard.read_into(0, self.rows[first : first + shard.rows])
            return True
        if not may_map():
            return False
        with shard.open() as fd:
            try:
                self.region.place(first * self._step_bytes, fd, shard.rows * self._step_bytes)
            except OSError:
                return False
        return True

    def runs(self, length: int) -> Array:
        """A view whose element i is the `length` rows from row i on, as one opaque value."""
        if length not in self._runs:
            run = np.dtype((np.void, length * self._step_bytes))
            count = max(0, len(self.rows) - length + 1)
            memory = as_bytes(self.rows)
            self._runs[length] = np.ndarray(count, run, memory.data, strides=self._step_bytes)
        return self._runs[length]
