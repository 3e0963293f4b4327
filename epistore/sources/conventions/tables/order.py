"""Bringing the rows of one episode together, in the order of their steps.

Only a new row number for each row is held in memory. The rows themselves move through a scratch
file, an array at a time, when that array is first read.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from epistore.core.rows import BLOCK_BYTES, Array
from epistore.io.listing import natural_key
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.step_table import edges_from_starts, squeezed
from epistore.sources.conventions.tables.marks import EndFlags, find_marks
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Request

_BLOCK_ROWS = 2**16
_CLOCKS = ("timestamp", "time")


def id_keys(steps: StepArrays, length: int) -> tuple[list[str], list[str]]:
    """The keys of the columns that say which episode a row is in, and of the one that says which
    environment. Either list may be empty."""
    marks, named_keys = find_marks(steps.arrays), steps.options.ids
    if named_keys == ("none",) or (steps.is_episode and not named_keys):
        return [], []
    steps.require_arrays("ids", named_keys)
    for key in (key for key in named_keys if not steps.is_column(key, length)):
        raise steps.ambiguity(f"{key} has no id for each of its {length} steps. Name another")
    episodes, environment = [marks.get("ids", "")], marks.get("environment", "")
    episodes = [key for key in named_keys if key != environment] or episodes
    has_environment = steps.is_column(environment, length) and (
        environment in named_keys or has_whole_numbers(steps.arrays[environment])  # not a sensor
    )
    return [k for k in episodes if steps.is_column(k, length)], [environment] * has_environment


def counter_key(steps: StepArrays, length: int) -> str | None:
    """The key of the column that holds each step's number or time, if there is one."""
    key = find_marks(steps.arrays).get("counter", "")
    is_usable = steps.is_column(key, length) and steps.arrays[key].dtype.kind in "iuf"
    return key if is_usable and steps.options.starts != "none" else None


def has_whole_numbers(column: SourceArray) -> bool:
    """Whether a column starts with whole numbers only. The dtype does not tell, since some files
    hold nothing but floats."""
    return column.dtype.kind != "f" or not (column[:_BLOCK_ROWS] % 1).any()


def compare_with_previous(column: SourceArray, test: Callable[[Array, Array], Array]) -> Array:
    """`test(row, the row before it)` for each row, and False for the first."""
    result = np.zeros(column.shape[0], bool)
    for start in range(1, len(result), _BLOCK_ROWS):
        values = squeezed(column[start - 1 : start + _BLOCK_ROWS])
        result[start : start + _BLOCK_ROWS] = test(values[1:], values[:-1])
    return result


def rows_that_change(steps: StepArrays, keys: list[str], length: int) -> Array:
    """For each row, whether any of these columns differs from the row before."""
    result = np.zeros(length, bool)
    for key in keys:
        result |= compare_with_previous(steps.arrays[key], np.not_equal)
    return result


def with_rows_in_order(
    steps: StepArrays, length: int, scratch: Scratch, request: Request
) -> StepArrays:
    """The table with the rows of each id brought together, and sorted by their step numbers. Most
    tables are in order already."""
    episodes, environments = id_keys(steps, length)
    keys, counter = episodes + environments, counter_key(steps, length)
    options = steps.options
    # Lengths and end rows refer to the rows as they lie, so then none may move.
    cuts_by_row_number = options.lengths or not all(
        steps.has_rows(key, length) for key in options.ends
    )
    if length < 2 or not (keys or counter) or (cuts_by_row_number and options.ends != ("none",)):
        return steps
    starts = rows_that_change(steps, keys, length)
    new_rows = None
    if not _ids_change_only_at_ends(steps, starts, request) and (
        found := _order_by_id(steps, keys, starts)
    ):
        new_rows, edges = found
        request.note(f"rows with the same {' and '.join(keys)} lay apart, and are brought together")
        steps = replace(steps, is_gathered=True)
    else:
        edges = edges_from_starts(starts)
    if steps.is_gathered and options.starts != "none":  # its rows may be in any order
        counter = counter or next((k for k in _CLOCKS if steps.is_column(k, length)), None)
    column = steps.arrays.get(counter or "")
    if (
        column is not None
        and column.dtype.kind in "iuf"
        and (steps.is_gathered or has_whole_numbers(column))
    ):
        column = column if new_rows is None else _reordered(column, new_rows, scratch)
        are_episodes = steps.is_episode or (bool(episodes) and len(edges) > 2)
        if (sorted_rows := _order_by_counter(column, edges, are_episodes)) is not None:
            new_rows = sorted_rows if new_rows is None else sorted_rows[new_rows]
            request.note(f"rows are sorted by {counter}. To leave them, use -o starts=none")
    if new_rows is None:
        return steps
    sound = [k for k, a in steps.arrays.items() if not isinstance(a, BadArray)]
    moved = {
        k: _reordered(steps.arrays[k], new_rows, scratch)
        for k in sound
        if steps.has_rows(k, length)
    }
    return replace(steps, arrays={**steps.arrays, **moved}, is_reordered=True)


def _ids_change_only_at_ends(steps: StepArrays, starts: Array, request: Request) -> bool:
    """Whether the id changes, at the rows `starts`, only where an episode has ended. An id that
    comes back then starts another episode, and its rows are not gathered."""
    if not starts.any():
        return True
    if counter := counter_key(steps, len(starts)):
        column = steps.arrays[counter]
        first = column[:1].item()
        if not (starts & compare_with_previous(column, lambda now, _: now != first)).any():
            return True
        if compare_with_previous(column, np.less).any():
            return False  # some rows of an id start elsewhere than at the first step
    flags = EndFlags(steps, len(starts), request.wants)
    ended = flags.ended(flags.per_step_keys if steps.options.ends != ("none",) else ())
    return not (starts[1:] & ~ended[:-1]).any()


def _order_by_id(steps: StepArrays, keys: list[str], starts: Array) -> tuple[Array, Array] | None:
    """Each row's new number once the rows are ordered by id, and the edges between the ids. None if
    the rows of each id lie together already."""
    numbers: dict[tuple[object, ...], int] = {}
    new_rows = np.empty(len(starts), np.uint32)
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(starts), _BLOCK_ROWS)]
    for block in blocks:
        runs = edges_from_starts(starts[block])
        columns = [squeezed(steps.arrays[key][block])[runs[:-1]] for key in keys]
        if any(each.dtype.kind == "f" and np.isnan(each).any() for each in columns):
            raise steps.ambiguity(f"some rows have no {keys[0]}. Fill it in, or use -o ids=none")
        ids = zip(*(each.tolist() for each in columns), strict=True)
        new_rows[block] = np.repeat(
            [numbers.setdefault(i, len(numbers)) for i in ids], np.diff(runs)
        )
    if len(numbers) == np.count_nonzero(starts) + 1:
        return None
    ranked = sorted(numbers, key=lambda i: [natural_key(v) if type(v) is str else v for v in i])
    ranks = np.argsort([numbers[each] for each in ranked])
    counts = sum(np.bincount(ranks[new_rows[block]], minlength=len(ranks)) for block in blocks)
    edges = np.r_[0, np.cumsum(counts)]
    free = edges[:-1].copy()
    for block in blocks:  # a counting sort, in place
        order = np.argsort(rank := ranks[new_rows[block]], kind="stable")
        rank = rank[order]
        new_rows[block][order] = free[rank] + np.arange(len(rank)) - rank.searchsorted(rank)
        free += np.bincount(rank, minlength=len(ranks))
    return new_rows, edges


def _order_by_counter(counter: SourceArray, edges: Array, are_episodes: bool) -> Array | None:
    """Each row's new number once the rows between two edges are sorted. None if no row has to move.

    Rows are not sorted where the counter seems to have started anew: if a number occurs twice, or
    if the numbers have gaps and the rows are not known to be one episode.
    """
    falls = compare_with_previous(counter, np.less)
    falls[edges[:-1]] = False
    new_rows = None
    for at in np.flatnonzero(np.logical_or.reduceat(falls, edges[:-1])).tolist():
        start, stop = edges[at : at + 2].tolist()
        head = counter[start : min(stop, start + _BLOCK_ROWS)]
        if len(np.unique(head)) < len(head):  # most often so, and then the rest stays unread
            continue
        order = np.argsort(values := squeezed(counter[start:stop]))
        gaps = np.diff(values[order])
        if gaps.min() > 0 and (are_episodes or gaps.max() == 1):
            new_rows = np.arange(len(falls), dtype=np.uint32) if new_rows is None else new_rows
            new_rows[start + order] = np.arange(start, stop)
    return new_rows


def _reordered(array: SourceArray, new_rows: Array, scratch: Scratch) -> SourceArray:
    """The array with its row i moved to row `new_rows[i]`."""
    row_bytes = 2**10 if array.dtype == object else array.dtype.itemsize
    stride = max(1, BLOCK_BYTES // max(32, row_bytes * math.prod(array.shape[1:])))
    starts = range(0, len(new_rows), stride)

    @cache
    def pieces() -> dict[int, list[int]]:
        """Reads the array once, and writes its rows to the scratch file by the chunk that they move
        to. Returns the offsets of each chunk's pieces."""
        offsets = defaultdict(list)
        for start in starts:
            order = np.argsort(new_rows[start : start + stride] // stride, kind="stable")
            chunks, within = np.divmod(new_rows[start : start + stride][order], stride)
            rows = array[start : start + stride][order]
            for a, b in pairwise([0, *(np.flatnonzero(np.diff(chunks)) + 1), len(rows)]):
                offsets[int(chunks[a])].append(scratch.put((within[a:b], rows[a:b])))
        return offsets

    def chunk(number: int) -> Array:
        count = min(stride, len(new_rows) - starts[number])
        rows = np.empty((count, *array.shape[1:]), array.dtype)
        for within, piece in map(scratch.get, pieces()[number]):
            rows[within] = piece
        return rows

    return ChunkedArray(array.dtype, array.shape, starts, chunk)
