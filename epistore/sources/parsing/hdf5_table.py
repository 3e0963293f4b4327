"""An HDF5 file whose arrays hold all episodes end to end."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epistore.errors import SourceError, UsageError, some_of, suggest
from epistore.rows import Array
from epistore.sources.parsing.hdf5 import Column, Group, open_hdf5
from epistore.sources.parsing.hdf5_format import UNIT_BYTES, each_episode
from epistore.sources.parsing.hdf5_series import Note, as_attrs, split_by_length
from epistore.sources.parsing.step_table import as_flags, bounds_from_ends
from epistore.sources.source import Request, SourceEpisode, Unit

Cut = Callable[[SourceEpisode, int, int], None]
"""Fills an episode from the rows `start:stop`."""


@dataclass(frozen=True, kw_only=True)
class TableUnit(Unit):
    """Some episodes of a table. Its arrays are opened once, and read ahead across episodes."""

    spans: tuple[tuple[int, int], ...]

    @abstractmethod
    def cutter(self, root: Group, request: Request) -> Cut: ...

    @classmethod
    def covering(
        cls, root: Group, columns: Collection[Column], starts: Array, stops: Array, **options: Any
    ) -> list[Unit]:
        """Units for the episodes that are the rows `starts[i]:stops[i]`."""
        if not len(starts):
            return []
        step_bytes = sum(column.nbytes // max(1, column.shape[0]) for column in columns)
        # Both neighbours decompress a chunk that lies across their border, so borders are few.
        widest = max(columns, key=lambda column: column.nbytes)
        unit_rows = max(UNIT_BYTES // max(1, step_bytes), 4 * widest.stride)
        lengths = stops - starts
        borders = np.flatnonzero(np.diff((np.cumsum(lengths) - lengths) // unit_rows)) + 1
        return [
            cls(
                name=f"{root.file}, from row {spans[0, 0]}",
                files=(root.file,),
                size=int(np.diff(spans).sum()) * step_bytes,
                episodes=len(spans),
                spans=tuple(map(tuple, spans.tolist())),
                **options,
            )
            for spans in np.split(np.column_stack([starts, stops]), borders)
        ]

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_hdf5(self.files[0]) as root:
            cut = self.cutter(root, request)
            attrs = as_attrs(root.attrs(), request.note)

            def episode(span: tuple[int, int]) -> SourceEpisode:
                result = SourceEpisode(f"{root.place}, rows {span[0]}:{span[1]}", {}, dict(attrs))
                cut(result, *span)
                return result

            yield from each_episode(episode, self.spans)


def table_columns(
    root: Group, measure: str, required: Sequence[str], skip: tuple[str, ...], note: Note
) -> dict[str, Column]:
    """The arrays that have as many rows as the one named `measure`."""
    model = root.column(measure)
    if not model.shape:
        raise SourceError(f"{model.place}: it is one value, not one per step. Check --format.")
    steps, others = split_by_length(root.columns(skip), model.shape[0], required)
    if others:
        note(f"left out, for not holding numbers or text per step: {some_of(others, 20)}")
    return steps


def flags_of(column: Column, start: int = 0, stop: int | None = None) -> Array:
    return as_flags(column[start:stop], column.place)


def end_keys(option: tuple[str, ...], default: tuple[str, ...]) -> tuple[str, ...]:
    """The flags that the option `ends` stands for."""
    return () if option == ("none",) else option or default


def episode_bounds(
    columns: Mapping[str, Column], ends: Sequence[str], max_steps: int | None, note: Note
) -> Array:
    """The bounds of episodes that end at a flag in any of `ends`, or after `max_steps` steps."""
    if max_steps is not None and max_steps < 1:
        raise UsageError(f"max_steps is a number of steps, so it cannot be {max_steps}.")
    is_end = np.zeros(next(iter(columns.values())).shape[0], bool)
    for key in ends:
        if key not in columns:
            raise UsageError(f"ends: the file has no array {key!r}. {suggest(key, columns)}")
        is_end |= flags_of(columns[key])
    bounds = bounds_from_ends(is_end)
    if max_steps is not None:
        for at in np.flatnonzero(np.diff(bounds) > max_steps):
            is_end[bounds[at] + max_steps - 1 : bounds[at + 1] : max_steps] = True
        bounds = bounds_from_ends(is_end)
    rules = [f"where {' or '.join(ends)} is set"] * bool(ends)
    rules += [f"after {max_steps} steps"] * (max_steps is not None)
    note(
        f"episodes end {', or '.join(rules) or 'with their file'}. "
        "Choose other flags with -o ends=KEY,KEY and a step limit with -o max_steps=N"
    )
    return bounds


def mark_incomplete(episode: SourceEpisode, note: Note) -> None:
    episode.attrs["incomplete"] = True
    note("episodes that are cut off are kept, and marked in attrs['incomplete']")
