"""Exact statistics per dimension, in bounded memory. NaN counts as a missing value."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from epistore.core.rows import Array

Blocks = Callable[[], Iterator[Array]]
"""Starts a pass over the data, in blocks of shape (values, dimensions)."""

QUANTILES = {"min": 0.0, "q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99, "max": 1.0}

MAX_VALUES_IN_MEMORY = 2**24
# Wide rows are taken a group of dimensions at a time, so that a value costs the same at any width.
_MIN_GROUP_DIMENSIONS = 128
_MIN_GROUP_VALUES = 2**19
# From here on, counting values of one byte is faster than sorting them.
_MIN_COUNTED_ROWS = 4096


def statistics(
    blocks: Callable[[slice], Iterator[Array]], rows: int, dimensions: int, dtype: np.dtype[Any]
) -> dict[str, Array]:
    """`blocks` starts a pass over some dimensions, and `rows` is an upper bound of its length.

    A dimension without any value is NaN throughout.
    """
    width, groups = max(_MIN_GROUP_DIMENSIONS, _MIN_GROUP_VALUES // max(1, rows)), []
    for start in range(0, dimensions, width):
        stop = min(start + width, dimensions)
        groups.append(_of_group(partial(blocks, slice(start, stop)), rows, stop - start, dtype))
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def _of_group(blocks: Blocks, rows: int, dimensions: int, dtype: np.dtype[Any]) -> dict[str, Array]:
    is_sorted_faster = dtype.itemsize > 1 or rows < _MIN_COUNTED_ROWS
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        count, mean, squares = _moments(blocks, dimensions)
        if count.any() and rows * dimensions <= MAX_VALUES_IN_MEMORY and is_sorted_faster:
            values = np.concatenate([_by_dimension(block) for block in blocks()], axis=1)
            values.sort(axis=1)  # NaN goes last
            quantiles = _quantiles(count, lambda ranks: np.take_along_axis(values, ranks, axis=1))
        else:
            quantiles = _quantiles(count, lambda ranks: _select(blocks, ranks, dtype))
        stats = {"mean": mean, "std": np.sqrt(squares / count), **quantiles}
    return {name: np.where(count > 0, values, np.nan) for name, values in stats.items()}


def _by_dimension(block: Array) -> Array:
    return np.array(block.T, np.float64, order="C")


def _moments(blocks: Blocks, dimensions: int) -> tuple[Array, Array, Array]:
    """Merges each block's own mean and squared deviations, so large values lose no precision."""
    count = np.zeros(dimensions, np.int64)
    mean, squares = np.zeros(dimensions), np.zeros(dimensions)
    for block in blocks():
        values = _by_dimension(block)
        missing = np.isnan(values)
        new = values.shape[1] - np.count_nonzero(missing, axis=1)
        values[missing] = 0
        block_mean = values.sum(axis=1) / np.maximum(new, 1)
        values -= block_mean[:, None]
        values[missing] = 0
        shift, share = block_mean - mean, new / np.maximum(count + new, 1)
        squares += np.einsum("ij,ij->i", values, values) + shift**2 * count * share
        mean += shift * share
        count += new
    return count, mean, squares


def _quantiles(count: Array, at_ranks: Callable[[Array], Array]) -> dict[str, Array]:
    """Linear between the two nearest values, as NumPy's are."""
    positions = np.maximum(count - 1, 0)[:, None] * np.array(list(QUANTILES.values()))
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)], axis=1).astype(np.int64)
    low, high = np.split(at_ranks(ranks).astype(np.float64), 2, axis=1)
    values = np.where(low == high, low, low + (high - low) * (positions % 1))
    return dict(zip(QUANTILES, values.T, strict=True))


def _select(blocks: Blocks, ranks: Array, dtype: np.dtype[Any]) -> Array:
    """The value at each rank of each dimension, found a byte per pass from the top byte down."""
    dtype = dtype if dtype.kind in "iu" or dtype == np.float64 else _comparable(dtype)
    remaining, prefixes = ranks.copy(), np.zeros(ranks.shape, f"u{dtype.itemsize}")
    for byte in reversed(range(dtype.itemsize)):
        counts = np.zeros((*remaining.shape, 256), np.int64)
        for block in blocks():
            keys = _sort_keys(np.array(block.T, dtype, order="C"))
            _count_next_byte(keys, prefixes, byte, counts)
        below = np.cumsum(counts, axis=2) - counts
        digits = (below <= remaining[..., None]).sum(axis=2) - 1
        remaining -= np.take_along_axis(below, digits[..., None], axis=2)[..., 0]
        prefixes |= digits.astype(prefixes.dtype) << 8 * byte
    return _values_of(prefixes, dtype)


def _comparable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint8 if dtype.kind == "b" else np.float32)


def _count_next_byte(keys: Array, prefixes: Array, byte: int, counts: Array) -> None:
    is_top = byte == keys.itemsize - 1
    for dimension, column in enumerate(keys):
        shifted = column >> 8 * byte
        for prefix in np.unique(prefixes[dimension]).tolist():  # NumPy 1 cannot shift a uint64
            within = shifted if is_top else shifted[shifted >> 8 == prefix >> 8 * (byte + 1)]
            digits = np.bincount(within.astype(np.uint8), minlength=256)
            counts[dimension, prefixes[dimension] == prefix] += digits


def _sort_keys(values: Array) -> Array:
    """Unsigned integers in the order of the values, with every NaN last."""
    bits: Array = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    if values.dtype.kind == "f":
        return np.where(np.isnan(values), sign | ~sign, np.where(bits & sign, ~bits, bits | sign))
    return bits ^ sign if values.dtype.kind == "i" else bits


def _values_of(keys: Array, dtype: np.dtype[Any]) -> Array:
    sign = keys.dtype.type(1 << 8 * keys.itemsize - 1)
    if dtype.kind == "f":
        keys = np.where(keys & sign, keys ^ sign, ~keys)
    return (keys ^ sign if dtype.kind == "i" else keys).view(dtype)
