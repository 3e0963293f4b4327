"""Reading rows that lie in no table: compressed frames, video and text."""

import math
from collections.abc import Sequence

import numpy as np

from epistore.core.errors import StoreError
from epistore.core.fields import Field
from epistore.core.resize import Resize
from epistore.core.rows import Array, object_rows
from epistore.core.slots import Read, Slots
from epistore.format.column import Column, RowError, Run
from epistore.format.part import Part


def read_in_runs(
    reads: Sequence[Read],
    name: str,
    field: Field,
    parts: Sequence[Part],
    resize: Resize | None,
    is_cold: bool,
) -> None:
    """Carry out reads by asking the columns for runs: neighbouring rows with neighbouring targets.

    A row that is wanted again, as by edge padding, is decoded once and then copied. Each read's
    `out` must be contiguous. With `is_cold`, the disk is told of all runs before the first is read.
    """
    outs = [out.reshape(math.prod(out.shape[:2]), *out.shape[2:]) for _, out, _ in reads]
    wanted = [_real_slots(read, target, outs[target], field) for target, read in enumerate(reads)]
    targets, places, keys = wanted[0] if len(wanted) == 1 else np.hstack(wanted)
    if not len(keys):
        return
    # Slot i wants the row `keys[i]` at `outs[targets[i]][places[i]]`. A run is made of the slots
    # that are the first to want their row, and ends where the row, place or target jumps.
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    new = np.sort(first)
    breaks = (np.diff(keys[new]) != 1) | (np.diff(places[new]) != 1)
    bounds = np.flatnonzero(np.concatenate([[True], breaks | (np.diff(targets[new]) != 0), [True]]))
    run_starts = new[bounds[:-1]]
    starts = Slots.of_keys(keys[run_starts])
    columns = {part: parts[part].column(name) for part in set(starts.parts.tolist())}
    by_kind: dict[type[Column], list[Run]] = {}
    described = (
        starts.parts,
        starts.rows[:, 0],
        np.diff(bounds),
        targets[run_starts],
        places[run_starts],
    )
    for part, row, length, target, place in zip(*(a.tolist() for a in described), strict=True):
        column = columns[part]
        by_kind.setdefault(type(column), []).append(Run(column, row, length, outs[target], place))
        if is_cold:
            column.will_need(row, row + length)
    try:
        for kind, runs in by_kind.items():
            if resize is None:
                kind.read_runs(runs)
            else:
                kind.read_resized(runs, resize)
    except RowError as error:
        part = next(n for n, column in columns.items() if str(column.file.path) == error.path)
        raise _damage_error(error, name, parts, part) from error
    if len(new) < len(keys):
        origins = first[inverse]
        for repeat in np.flatnonzero(origins != np.arange(len(origins))).tolist():
            origin = origins[repeat]
            outs[targets[repeat]][places[repeat]] = outs[targets[origin]][places[origin]]


def _damage_error(error: RowError, name: str, parts: Sequence[Part], at: int) -> StoreError:
    """Names the episode and step of a row that failed to decode in the part `at`."""
    bounds = parts[at].episode_bounds(name)
    within = int(np.searchsorted(bounds, error.row, "right")) - 1
    episode = sum(part.entry.episodes for part in parts[:at]) + within
    return StoreError(
        f"{error.path}: the store is damaged: {name} of episode {episode}, step "
        f"{error.row - bounds[within]}: row {error.row} does not decode ({error.cause}). "
        "`epistore verify --decode` lists all such episodes. Restore them, or drop them with "
        "`epistore compact`."
    )


def _real_slots(read: Read, target: int, out: Array, field: Field) -> Array:
    """Write a read's padding into `out`. Returns the target, place and key of each real slot."""
    slots, _, at = read
    count, width = slots.rows.shape
    wanted = np.empty((3, count, width), np.int64)
    wanted[0] = target
    wanted[1] = (np.arange(count) if at is None else at)[:, None] * width + np.arange(width)
    wanted[2] = slots.keys()
    if slots.real is None:
        return wanted.reshape(3, -1)
    out[wanted[1][~slots.real]] = 0 if field.kind == "array" else object_rows([field.padding])
    return wanted[:, slots.real]
