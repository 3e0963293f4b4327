"""Reading from columns that are not one mapped array: compressed frames, video and text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from epistore.core.errors import StoreError
from epistore.core.fields import Field
from epistore.core.resize import Resize
from epistore.core.rows import Array, object_rows
from epistore.core.slots import Read
from epistore.format.column import Column, RowError, Run
from epistore.format.part import Part


def read_in_runs(
    reads: Sequence[Read],
    field: Field,
    columns: Mapping[int, Column],
    first_numbers: Array,
    resize: Resize | None,
    is_cold: bool,
) -> None:
    """A row that is wanted again, as by edge padding, is read once and then copied.

    `first_numbers` numbers the rows of all parts. The targets must be contiguous.
    """
    outs = [out.reshape(math.prod(out.shape[:2]), *out.shape[2:]) for _, out, _ in reads]
    wanted = [_wanted(read, target, outs[target], field) for target, read in enumerate(reads)]
    targets, places, parts, rows = wanted[0] if len(wanted) == 1 else np.hstack(wanted)
    if not len(rows):
        return
    numbers = first_numbers[parts] + rows
    _, first, inverse = np.unique(numbers, return_index=True, return_inverse=True)
    new = np.sort(first)
    breaks = (np.diff(numbers[new]) != 1) | (np.diff(places[new]) != 1)
    bounds = np.flatnonzero(np.concatenate([[True], breaks | (np.diff(targets[new]) != 0), [True]]))
    heads = new[bounds[:-1]]
    by_kind: dict[type[Column], list[Run]] = {}
    described = (parts[heads], rows[heads], np.diff(bounds), targets[heads], places[heads])
    for part, row, length, target, place in zip(*(a.tolist() for a in described), strict=True):
        column = columns[part]
        by_kind.setdefault(type(column), []).append(Run(column, row, length, outs[target], place))
        if is_cold:
            column.will_need(row, row + length)
    for kind, runs in by_kind.items():
        if resize is None:
            kind.read_runs(runs)
        else:
            kind.read_resized(runs, resize)
    if len(new) < len(numbers):
        origins = first[inverse]
        for repeat in np.flatnonzero(origins != np.arange(len(origins))).tolist():
            origin = origins[repeat]
            outs[targets[repeat]][places[repeat]] = outs[targets[origin]][places[origin]]


@contextmanager
def naming_steps(name: str, parts: Sequence[Part], columns: Mapping[int, Column]) -> Iterator[None]:
    """Says which episode and step a row is that fails within the block. `columns` are by part."""
    try:
        yield
    except RowError as error:
        [number] = (n for n, column in dict(columns).items() if str(column.file.path) == error.path)
        bounds = parts[number].episode_bounds(name)
        within = int(np.searchsorted(bounds, error.row, "right")) - 1
        episode = sum(part.entry.episodes for part in parts[:number]) + within
        raise StoreError(
            f"{error.path}: the store is damaged: {name} of episode {episode}, step "
            f"{error.row - bounds[within]}: row {error.row} does not decode ({error.cause}). "
            "`epistore verify --decode` lists all such episodes. Restore them, or drop them with "
            "`epistore compact`."
        ) from error


def _wanted(read: Read, target: int, out: Array, field: Field) -> Array:
    """Write a read's padding. Returns the target, place, part and row of each real slot."""
    slots, _, at = read
    count, width = slots.rows.shape
    wanted = np.empty((4, count, width), np.int64)
    wanted[0] = target
    wanted[1] = (np.arange(count) if at is None else at)[:, None] * width + np.arange(width)
    wanted[2] = slots.parts[:, None]
    wanted[3] = slots.rows
    if slots.real is None:
        return wanted.reshape(4, -1)
    out[wanted[1][~slots.real]] = 0 if field.kind == "array" else object_rows([field.padding])
    return wanted[:, slots.real]
