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
_COSTLY_GROUP_DIMENSIONS = 2048
# From here on, counting values of one byte is faster than sorting them.
_MIN_COUNTED_ROWS = 4096
# Counting makes several temporary arrays, and is faster if they stay in a core's cache.
_CACHED_VALUES = 2**14


def statistics(
    blocks: Callable[[slice], Iterator[Array]],
    rows: int,
    dimensions: int,
    dtype: np.dtype[Any],
    is_costly: bool = False,
) -> dict[str, Array]:
    """`blocks` starts a pass over some dimensions, and `rows` is an upper bound of its length.

    A dimension without any value is NaN throughout. `is_costly` says that a pass over some
    dimensions costs as much as one over all.
    """
    least = _COSTLY_GROUP_DIMENSIONS if is_costly else _MIN_GROUP_DIMENSIONS
    width, groups = max(least, _MIN_GROUP_VALUES // max(1, rows)), []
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
    # A group is the values of one dimension that share the bytes found so far for some rank.
    groups, subgroups = np.arange(len(ranks))[:, None], list[Array]()
    for byte in reversed(range(dtype.itemsize)):
        counts = np.zeros((groups.max() + 1, 256), np.int64)
        for block in blocks():
            for piece in np.array_split(block, 1 + block.size // _CACHED_VALUES):
                _count_next_byte(_sort_keys(np.ascontiguousarray(piece, dtype)), subgroups, counts)
        below = (np.cumsum(counts, axis=1) - counts)[groups]
        digits = (below <= remaining[..., None]).sum(axis=2) - 1
        remaining -= np.take_along_axis(below, digits[..., None], axis=2)[..., 0]
        prefixes |= digits.astype(prefixes.dtype) << 8 * byte
        wanted = np.unique(cells := groups * 256 + digits)
        subgroups.append(np.full(counts.size, -1))
        subgroups[-1][wanted] = np.arange(len(wanted))
        groups = subgroups[-1][cells]
    return _values_of(prefixes, dtype)


def _comparable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint8 if dtype.kind == "b" else np.float32)


def _count_next_byte(keys: Array, subgroups: list[Array], counts: Array) -> None:
    """Each table of `subgroups` leads from a group and a byte to the next group, or to -1."""

    def byte_of(keys: Array, depth: int) -> Array:
        shifted: Array = keys >> keys.dtype.type(8 * (keys.itemsize - 1 - depth))
        return shifted.astype(np.uint8)

    cells = (256 * np.arange(keys.shape[1]) + byte_of(keys, 0)).reshape(-1)
    for depth, table in enumerate(subgroups, 1):
        groups = table.take(cells)
        wanted = np.flatnonzero(groups >= 0)
        keys = keys.take(wanted)
        cells = 256 * groups.take(wanted) + byte_of(keys, depth)
    np.add.at(counts.reshape(-1), cells, 1)


def _sort_keys(values: Array) -> Array:
    """Unsigned integers in the order of the values, with every NaN last."""
    bits: Array = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    if values.dtype.kind == "f":
        ones_if_negative = -(bits >> bits.dtype.type(8 * values.itemsize - 1))
        keys: Array = bits ^ (ones_if_negative | sign)
        keys[np.isnan(values)] = sign | ~sign
        return keys
    return bits ^ sign if values.dtype.kind == "i" else bits


def _values_of(keys: Array, dtype: np.dtype[Any]) -> Array:
    sign = keys.dtype.type(1 << 8 * keys.itemsize - 1)
    if dtype.kind == "f":
        keys = np.where(keys & sign, keys ^ sign, ~keys)
    return (keys ^ sign if dtype.kind == "i" else keys).view(dtype)
