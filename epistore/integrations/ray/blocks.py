"""Rows in blocks of bounded size, counted before any is read."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array

BLOCK_BYTES = 2**24
_CELL_BYTES = 2**10  # a guess, for text and whatever else varies in size

Gather = Callable[[int, int], dict[str, Any]]
"""Gives the columns of the items `start:stop`. It pickles as an address."""


@dataclass(frozen=True)
class Blocks:
    """Each array has an entry for each block's start, and one for the end."""

    gather: Gather
    items: Array
    rows: Array
    """Fewer than `items` where `gather` leaves some out."""
    sizes: Array

    @classmethod
    def even(cls, gather: Gather, count: int, row_bytes: int, absent: Array | None = None) -> Self:
        items = np.append(np.arange(0, count, max(1, BLOCK_BYTES // row_bytes)), count)
        rows = items if absent is None else items - absent.searchsorted(items)
        return cls(gather, items, rows, rows * row_bytes)

    @classmethod
    def by_size(cls, gather: Gather, row_bytes: Array) -> Self:
        """A row that is larger than a block is a block by itself."""
        before, edges = np.append(0, np.cumsum(row_bytes)), [0]
        while (start := edges[-1]) < len(row_bytes):
            fitting = int(before.searchsorted(before[start] + BLOCK_BYTES, side="right")) - 1
            edges.append(max(start + 1, fitting))
        return cls(gather, np.array(edges), np.array(edges), before[edges])


def bytes_of(fields: Iterable[Field]) -> int:
    total = 0
    for field in fields:
        dtype = field.array_dtype
        total += math.prod(field.array_shape) * (_CELL_BYTES if dtype.hasobject else dtype.itemsize)
    return max(1, total)
