"""Frames that a source holds as floats or wide integers, although uint8 would do."""

from dataclasses import replace

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array, LazyRows


def as_uint8(pixels: Array) -> Array | None:
    """The same values as uint8, if all of them are whole numbers in 0..255."""
    with np.errstate(invalid="ignore"):
        converted = pixels.astype(np.uint8, copy=False)
    return converted if np.array_equal(converted, pixels) else None


def uint8_rows(rows: LazyRows, message: str) -> LazyRows:
    """Nothing is rounded: a value that uint8 cannot hold is an error with this message."""

    def convert(block: Array) -> Array:
        if (converted := as_uint8(block)) is None:
            raise SourceError(message)
        return converted

    field = replace(rows.field, dtype=np.dtype(np.uint8))
    return LazyRows(len(rows), field, lambda: map(convert, rows.blocks()))
