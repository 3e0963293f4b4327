"""Cutting a table of steps into episodes, and what to do with its next observations."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES, Array, Rows, blocks_of
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.source import Note, SourceEpisode, Wants


def with_drop_hint(error: SourceError, name: str) -> SourceError:
    return SourceError(f"{error} Or leave the field out with --drop {name}.")


@contextmanager
def unless_dropped(name: str, wants: Wants) -> Iterator[None]:
    """Ignores a `SourceError` in the block if the field `name` is dropped. Otherwise the error
    suggests dropping it."""
    try:
        yield
    except SourceError as error:
        if wants(name):
            raise with_drop_hint(error, name) from error


def squeezed(values: Array) -> Array:
    """Rewards or flags of shape (T, 1) as (T,). Any other shape is left as it is."""
    return values[:, 0] if values.shape[1:] == (1,) else values


def as_flags(values: Array, place: str) -> Array:
    """An array of bools, or of 0 and 1, as (T,) bool. `place` names the file and the array."""
    values = squeezed(values)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise SourceError(
            f"{place}: expected one flag per step, found {values.dtype}{list(values.shape)}. "
            "Save it as one bool per step."
        )
    flags = values.astype(bool, copy=False)
    if values.dtype != bool and len(odd := np.flatnonzero(flags != values)):
        raise SourceError(
            f"{place}: row {odd[0]} is {values[odd[0]]}, but a flag is 0 or 1. Correct the file."
        )
    return flags


def edges_from_starts(starts: Array) -> Array:
    """The edges for flags on first rows: episode i is `edges[i]:edges[i + 1]`. Rows before the
    first flag are an episode too."""
    return edges_from_ends(np.roll(starts, -1))


def edges_from_ends(ends: Array) -> Array:
    """The edges for flags on last rows: episode i is `edges[i]:edges[i + 1]`. Rows after the last
    flag are an episode too."""
    is_bound = np.ones(len(ends) + 1, bool)
    is_bound[1:-1] = ends[:-1]
    return np.flatnonzero(is_bound)


def with_step_limit(edges: Array, max_steps: int | None) -> Array:
    """The edges, with one more after every `max_steps` steps of an episode."""
    long = np.flatnonzero(np.diff(edges) > max_steps) if max_steps else ()
    cuts = (np.arange(edges[at], edges[at + 1], max_steps) for at in long)
    return np.unique(np.concatenate([edges, *cuts]))


def mark_incomplete(episode: SourceEpisode, note: Note) -> None:
    episode.attrs["incomplete"] = True
    note("episodes that are cut off are kept, and marked in attrs['incomplete']")


def repeats_following_row(
    observations: SourceArray, nexts: SourceArray, edges: Array | None = None
) -> bool:
    """Whether `nexts[t]` is `observations[t + 1]`, bit for bit, within every episode.

    The two are read a block at a time. Without `edges` they are one episode. Arrays of
    different types never repeat each other.
    """
    if (observations.dtype, observations.shape) != (nexts.dtype, nexts.shape):
        return False
    length = observations.shape[0]
    step_bytes = observations.dtype.itemsize * int(np.prod(observations.shape[1:]))
    stride = max(1, BLOCK_BYTES // max(1, step_bytes))
    for start in range(1, length, stride):
        stop = min(start + stride, length)
        differs = _rows_differ(observations[start:stop], nexts[start - 1 : stop - 1])
        if not np.isin(start + np.flatnonzero(differs), () if edges is None else edges).all():
            return False
    return True


def add_next_observations(
    episode: SourceEpisode,
    nexts: Mapping[str, Rows],
    repeating: Collection[str],
    note: Note,
) -> None:
    """Give an episode its next observations, which are keyed by the field that they follow.

    Of a field in `repeating` only the last row is new, and becomes the final observation. Any
    other is kept whole as `next/<field>`. Decide `repeating` once for the whole source, with
    `repeats_following_row`, or its episodes will differ in their fields.
    """
    for name, rows in nexts.items():
        if name not in repeating:
            episode.fields[f"next/{name}"] = rows
            note(f"next/{name} is kept whole: it does not always repeat the following row")
        elif len(rows):
            block = deque(blocks_of(rows), maxlen=1)[0]
            # A row of NaN is a null in the file, which means that there is no final observation.
            if not (block.dtype.kind == "f" and np.isnan(block[-1]).all()):
                episode.final[name] = block[-1]
            note(f"next/{name} only repeats the following row, so its last row is kept as final")


def _rows_differ(left: Array, right: Array) -> Array:
    if left.dtype == object:
        return np.array([not np.array_equal(*pair) for pair in zip(left, right, strict=True)])
    # As bytes, so that a NaN repeats itself.
    left, right = (
        np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8) for rows in (left, right)
    )
    differs: Array = (left != right).any(axis=1)
    return differs
