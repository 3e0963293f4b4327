"""A column that is gathered a block at a time, in a scratch file. This module imports pyarrow."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from epistore.core.errors import SourceError
from epistore.core.rows import Array, object_rows
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.arrow import column_rows, is_numeric
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.scratch import Scratch

_EXACT_IN_FLOAT = 2**53


@dataclass
class SpooledColumn:
    """Collects one column's blocks. Only cells with a value are written, since the dtype, and what
    fills the empty cells, are known only after the last block."""

    place: str
    name: str
    scratch: Scratch
    starts: list[int]
    """The first row of each block of the table so far, and of the one to come."""
    fault: str = ""
    """Why the column cannot be stored, if it cannot."""
    _offsets: dict[int, int] = field(default_factory=dict)
    _dtypes: set[np.dtype[Any]] = field(default_factory=set)
    _shapes: set[tuple[int, ...]] = field(default_factory=set)
    _kinds: set[str] = field(default_factory=set)
    _integer_range: tuple[int, int] = (0, 0)
    _filled: int = 0
    _has_null_items: bool = False

    @property
    def is_mixed(self) -> bool:
        """Whether only text can hold the values of all blocks."""
        return len(self._kinds) > 1 or (len(self._dtypes) > 1 and self._dtype() is None)

    def add(self, cells: Any) -> None:
        place, number = f"{self.place}, {self.name}", len(self.starts) - 1
        if number in self._offsets:
            raise SourceError(f"{place}: two columns have this name. Rename one.")
        if cells.null_count == len(cells):
            return
        present = None
        if pa.types.is_temporal(cells.type):
            cells = cells.cast(pa.string())
        if cells.null_count and (is_numeric(cells.type) or not pa.types.is_nested(cells.type)):
            present, cells = cells.is_valid().to_numpy(zero_copy_only=False), cells.drop_null()
        rows = column_rows(self._with_nan_items(cells), place)
        self._offsets[number] = self.scratch.put((rows, present))
        self._filled += len(rows)
        self._dtypes.add(rows.dtype)
        self._shapes.add(rows.shape[1:])
        is_text = isinstance(rows[0], str | bytes)
        self._kinds.add("text" if is_text else "vector" if np.ndim(rows[0]) else "number")
        if rows.dtype.kind in "iu" and rows.size:
            low, high = self._integer_range
            self._integer_range = min(low, int(rows.min())), max(high, int(rows.max()))

    def array(self) -> SourceArray:
        """The whole column, once all blocks have been added."""
        total = self.starts[-1]
        gaps, dtype = total - self._filled, self._dtype()
        # A vector or a group that is null as a whole is usually what follows the last step.
        if gaps and dtype == np.int64 and ("vector" in self._kinds or "/" in self.name):
            self._dtypes.add(np.dtype(np.float64))
            dtype = self._dtype()
        if self.fault:
            return BadArray(self.fault, (total,))
        if dtype is None or (gaps and dtype.kind != "f" and self._kinds != {"text"}):
            return BadArray(
                f"{self.place}, {self.name}: some values are null, in {gaps} of {total} rows. Fill "
                "them in.",
                (total,),
            )
        shape = () if dtype.hasobject else next(iter(self._shapes), ())
        decode = partial(self._decode, dtype, shape)
        array = ChunkedArray(dtype, (total, *shape), self.starts[:-1], decode)
        if dtype.kind == "f" and (gaps or self._has_null_items):
            array.remark = f"empty cells of {self.name} are stored as NaN"
        return array

    def _dtype(self) -> np.dtype[Any] | None:
        """The dtype for all blocks, or None if no type of number holds all values exactly."""
        dtype = np.result_type(*self._dtypes or [float], *[object] * (len(self._shapes) > 1))
        low, high = self._integer_range
        if dtype.kind != "f" or max(-low, high) <= _EXACT_IN_FLOAT:
            return dtype
        are_whole = all(each.kind != "f" for each in self._dtypes)
        return np.dtype(np.uint64) if are_whole and low >= 0 else None

    def _decode(self, dtype: np.dtype[Any], shape: tuple[int, ...], number: int) -> Array:
        length = self.starts[number + 1] - self.starts[number]
        rows: Array = np.empty((0, *shape), dtype)
        present = np.zeros(length, bool)
        if number in self._offsets:
            rows, present = self.scratch.get(self._offsets[number])
        if dtype.hasobject and not rows.dtype.hasobject:  # vectors of another length than elsewhere
            rows = object_rows(list(rows))
        if present is None:
            return rows.astype(dtype, copy=False)
        filled = np.full((length, *shape), "" if dtype.hasobject else np.nan, dtype)
        filled[present] = rows
        return filled

    def _with_nan_items(self, cells: Any) -> Any:
        """The cells with NaN for each null within a vector, which is how pandas and JavaScript
        write NaN."""
        if pa.types.is_list(cells.type) and not cells.null_count:
            return pa.ListArray.from_arrays(cells.offsets, self._with_nan_items(cells.values))
        if pa.types.is_null(cells.type):
            cells = cells.cast(pa.float64())
        if pa.types.is_floating(cells.type) and cells.null_count:
            self._has_null_items = True
            return cells.fill_null(np.nan)
        return cells
